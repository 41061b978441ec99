"""Fork 32 writers and a reader that open one ledger at the same instant, and print what each saw."""

import multiprocessing
import sys
from contextlib import suppress

import alembic.command  # noqa: F401 - loaded once, before the forks
import psycopg  # noqa: F401

from trialfleet.ledger.database import NoLedger
from trialfleet.ledger.store import Ledger

WRITERS = 32
forks = multiprocessing.get_context("fork")
together = forks.Barrier(WRITERS + 1)


def write(number):
    together.wait()
    with Ledger(sys.argv[1]) as ledger:
        ledger.db.write(lambda connection: ledger.store(connection, {str(number): b""}))
        sys.stdout.write(f"{ledger.uuid}\n")


def read():
    together.wait()
    while True:
        with suppress(NoLedger), Ledger(sys.argv[1], create=False) as ledger:
            if len(ledger.payloads([str(number) for number in range(WRITERS)])) == WRITERS:
                return sys.stdout.write(f"{ledger.uuid}\n")


writers = [forks.Process(target=write, args=(number,)) for number in range(WRITERS)]
reader = forks.Process(target=read, daemon=True)
for process in (reader, *writers):
    process.start()
for process in (*writers, reader):
    process.join()
    if process.exitcode:
        sys.exit(1)
