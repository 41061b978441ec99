"""Allocators: from a forecast to an arm's picks."""
