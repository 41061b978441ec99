"""Designs: how a run chooses, orders and judges its evaluations."""
