"""A fleet in one thread, on a clock of its own, in which every fault follows from a seed.

The run loop, the protocol, the ledger and the runner are the real ones. The broker, and the threads that keep
leases and claims alive, are simulated.
"""
