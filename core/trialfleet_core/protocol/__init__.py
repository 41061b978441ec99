"""The protocol: from recorded state to the tasks that are due and the receipts to commit.

It does no I/O and reads no clock. A design supplies generators that yield the work they wait for and the
phases they have finished, and `machine.Protocol` drives them. Resuming runs the same generators from the
start, and answers them from what is recorded.
"""
