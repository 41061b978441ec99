"""A fleet simulated in one thread, on a simulated clock, in which every fault follows from a seed.

The run loop, the protocol, the ledger and the task runner are the real ones. The broker, and the threads that
renew leases and claims, are simulated.
"""
