"""Receipts: the hash chain of a run."""

from dataclasses import dataclass
from hashlib import sha256

import rfc8785

from trialfleet_core.digests import Json

_DOMAIN = b"trialfleet.receipt.v1\0"
_STORED = ("seq", "prev", "phase", "replicate", "round", "input", "output", "epoch", "at", "hash")
"""The fields of a stored receipt. All but the last are hashed."""


@dataclass(frozen=True)
class Entry:
    """A finished phase, before it has a place in the chain. `input` and `output` are digests of payloads."""

    phase: str
    replicate: int | None
    round: int | None
    input: str
    output: str


@dataclass(frozen=True)
class Receipt:
    seq: int
    prev: str | None
    phase: str
    replicate: int | None
    round: int | None
    input: str
    output: str
    epoch: int
    at: str
    hash: str

    @property
    def entry(self) -> Entry:
        return Entry(self.phase, self.replicate, self.round, self.input, self.output)

    @property
    def place(self) -> str:
        """The receipt as a message names it."""
        position = "".join(
            f", {word} {number}"
            for word, number in (("replicate", self.replicate), ("round", self.round))
            if number is not None
        )
        return f"receipt {self.seq} ({self.phase}{position})"

    def to_json(self) -> Json:
        return {name: getattr(self, name) for name in _STORED}


def receipt_hash(fields: Json) -> str:
    return sha256(_DOMAIN + rfc8785.dumps({k: v for k, v in fields.items() if k != "hash"})).hexdigest()


def chain(entry: Entry, last: Receipt | None, epoch: int, at: str) -> Receipt:
    """The receipt for `entry` that follows `last`."""
    position = {"seq": last.seq + 1, "prev": last.hash} if last else {"seq": 0, "prev": None}
    fields: Json = {**position, "phase": entry.phase, "replicate": entry.replicate, "round": entry.round}
    fields |= {"input": entry.input, "output": entry.output, "epoch": epoch, "at": at}
    return Receipt(**fields, hash=receipt_hash(fields))
