"""Finding the payloads and artifact folders that runs refer to.

Every reference is a digest in hexadecimal, so this looks for those in a run's rows and in the JSON payloads
that they lead to. It knows no format, and so it can find too much but never too little.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from trialfleet.ledger import schema
from trialfleet.ledger.database import Database
from trialfleet.ledger.schema import payloads
from trialfleet.ledger.store import chunks

_DIGEST = re.compile(rb"[0-9a-f]{64}")
_BATCH_BYTES = 16 * 2**20


def tables_of_runs() -> list[sa.Table]:
    """The tables in which each row belongs to one run."""
    return [table for table in schema.metadata.sorted_tables if "run" in table.c]


class References:
    def __init__(self) -> None:
        self.digests: set[str] = set()
        self.payload_bytes: dict[str, int] = {}
        """The size of each of those digests that is a payload's."""
        self.row_bytes = 0

    def add_run(self, reader: Database | sa.Connection, run: str) -> None:
        found: set[str] = set()
        for table in tables_of_runs():
            if isinstance(reader, Database) and reader.format < table.info.get("since", ""):
                continue
            for row in _rows(reader, sa.select(*_texts(table)).where(table.c.run == run)):
                for value in filter(None, row):
                    self.row_bytes += len(value)
                    found.update(_digests_in(value if isinstance(value, bytes) else value.encode()))
        while new := found - self.digests:
            self.digests |= new
            found = {
                digest for body in self._json_payloads(reader, sorted(new)) for digest in _digests_in(body)
            }

    def _json_payloads(self, reader: Database | sa.Connection, digests: Sequence[str]) -> Iterator[bytes]:
        body = sa.cast(payloads.c.body, sa.LargeBinary)
        for some in chunks(digests):
            sizes = sa.select(payloads.c.digest, sa.func.length(payloads.c.body))
            found = dict(tuple(row) for row in _rows(reader, sizes.where(payloads.c.digest.in_(some))))
            self.payload_bytes |= found
            for batch in _batches(found):
                rows = _rows(reader, sa.select(body).where(payloads.c.digest.in_(batch)))
                yield from (data for (data,) in rows if data[:1] in (b"{", b"["))


def _rows(
    reader: Database | sa.Connection, query: sa.Select[Any] | sa.Select[*tuple[Any, ...]]
) -> Sequence[Any]:
    return reader.read(query) if isinstance(reader, Database) else reader.execute(query).all()


def _texts(table: sa.Table) -> Iterator[sa.ColumnElement[Any]]:
    for column in table.c:
        if isinstance(column.type, sa.LargeBinary):
            yield sa.cast(column, sa.LargeBinary)
        elif isinstance(column.type, sa.JSON | schema.SafeText) and column.name not in (
            "run",
            "key",
            "tasks",
        ):
            yield sa.cast(column, sa.Text)


def _digests_in(data: bytes) -> Iterator[str]:
    return map(bytes.decode, _DIGEST.findall(data))


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    """Groups of payloads that fit in RAM together."""
    batch, total = list[str](), 0
    for digest, size in sizes.items():
        if batch and total + size > _BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append(digest)
        total += size
    if batch:
        yield batch
