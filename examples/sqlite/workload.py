"""Time a small bank on SQLite: one commit for each transfer, among lookups and audits.

Every answer is checked against a copy of the balances in Python, so a wrong result fails the evaluation.
"""

import json
import random
import sqlite3
import sys
import time
from contextlib import closing

ACCOUNTS, OPENING = 20_000, 1000
# The size of a page is fixed by the first write, and entering WAL mode is a write, so page_size comes first.
PRAGMAS = ("page_size", "locking_mode", "journal_mode", "synchronous", "cache_size", "mmap_size")
LEVELS = {"normal": 1, "full": 2}


def require(found, expected, what):
    if found != expected:
        sys.exit(f"{what} is {found!s:.80}, and should be {expected!s:.80}")


def configure(db, params):
    """SQLite ignores a setting that it cannot apply, so each is read back."""
    for name in PRAGMAS:
        value = LEVELS[params[name]] if name == "synchronous" else params[name]
        db.execute(f"PRAGMA {name} = {value}")
        require(db.execute(f"PRAGMA {name}").fetchone()[0], value, name)


def open_accounts(db):
    db.execute("CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER, address TEXT)")
    db.execute("CREATE TABLE transfers (payer INTEGER, payee INTEGER, amount INTEGER)")
    db.execute("CREATE INDEX by_payer ON transfers (payer)")
    with db:
        rows = ((number, OPENING, f"{number:0200}") for number in range(ACCOUNTS))
        db.executemany("INSERT INTO accounts VALUES (?, ?, ?)", rows)


def trade(db, transfers, draw):
    books = [OPENING] * ACCOUNTS
    for count in range(transfers):
        payer, payee, amount = draw.randrange(ACCOUNTS), draw.randrange(ACCOUNTS), draw.randint(1, 50)
        with db:
            db.execute("INSERT INTO transfers VALUES (?, ?, ?)", (payer, payee, amount))
            for account, change in ((payer, -amount), (payee, amount)):
                db.execute("UPDATE accounts SET balance = balance + ? WHERE id = ?", (change, account))
                books[account] += change
        for account in draw.sample(range(ACCOUNTS), 10):
            [(balance,)] = db.execute("SELECT balance FROM accounts WHERE id = ?", (account,))
            require(balance, books[account], f"the balance of account {account}")
        if count % 50 == 0:
            [(total,)] = db.execute("SELECT sum(balance) FROM accounts")
            require(total, ACCOUNTS * OPENING, "the total")
    return books


def audit(db, transfers, books):
    require(db.execute("PRAGMA integrity_check").fetchone()[0], "ok", "the file")
    require(db.execute("SELECT count(*) FROM transfers").fetchone()[0], transfers, "the number of transfers")
    require([row[0] for row in db.execute("SELECT balance FROM accounts ORDER BY id")], books, "the ledger")


def main():
    request, transfers = json.load(sys.stdin), int(sys.argv[1])
    with closing(sqlite3.connect("bank.db")) as db:
        configure(db, request["params"])
        open_accounts(db)
        start = time.perf_counter()
        books = trade(db, transfers, random.Random(request["seed"]))
    seconds = time.perf_counter() - start  # after closing, so the time includes WAL's last checkpoint
    with closing(sqlite3.connect("bank.db")) as db:
        audit(db, transfers, books)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
