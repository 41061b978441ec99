"""The protocol: from recorded state to the tasks that are due and the receipts to commit.

It does no I/O and reads no clock. Each replicate is a generator that yields the work it waits for and
the phases it has finished; `machine.Protocol` drives them. Resuming replays them over what is recorded.
"""
