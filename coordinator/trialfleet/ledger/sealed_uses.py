"""Which runs have measured on which sealed files. A run's `choose` receipt is the record of its use."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from trialfleet.ledger.schema import meta, receipts, results, runs
from trialfleet.ledger.store import Ledger, chunks
from trialfleet_core.digests import Json, digest
from trialfleet_core.study.pinned import Manifest

TOMBSTONE_FIELD = "sealed_uses"
"""Deleting a run does not undo what was seen, so its use is kept under this name in its tombstone."""


@dataclass(frozen=True)
class SealedUse:
    run: str
    at: str
    files: list[str]
    """The digests of the sealed files."""
    reused_from: str | None = None
    """Set if it measured nothing, because that run had already made the same final measurements."""

    @property
    def time(self) -> datetime:
        return datetime.fromisoformat(self.at)


def sealed_digests(sealed: Manifest) -> set[str]:
    return {file["digest"] for file in sealed.values()} - {digest(b"")}


def uses_of(ledger: Ledger, files: Collection[str] | None = None) -> list[SealedUse]:
    """The uses by the ledger's runs of any of these files, or of any sealed file."""
    query = sa.select(receipts.c.run, receipts.c.at, receipts.c.output, runs.c.plan)
    chosen = ledger.db.read(query.join(runs, runs.c.id == receipts.c.run).where(receipts.c.phase == "choose"))
    plans, uses = ledger.payloads({row.plan for row in chosen}), []
    for row in (row for row in chosen if row.plan in plans):
        sealed = sealed_digests(json.loads(plans[row.plan])["evaluator"].get("sealed", {}))
        if sealed and (files is None or not sealed.isdisjoint(files)):
            uses.append(SealedUse(row.run, row.at, sorted(sealed), _source(ledger, row.run, row.output)))
    return uses


def _source(ledger: Ledger, run: str, output: str) -> str | None:
    picks = json.loads(ledger.payloads([output]).get(output, b"{}")).get("picks", ())
    query = sa.select(results.c.source).where(results.c.run == run)
    sources = [
        row.source
        for keys in chunks([pick["key"] for pick in picks])
        for row in ledger.db.read(query.where(results.c.key.in_(keys)))
    ]
    return min(sources) if sources and all(sources) else None


def looks_at(ledger: Ledger, sealed: Manifest, run: str) -> Json:
    """Whether `run` has used these files, and the runs that measured on any of them before, oldest first."""
    files = sealed_digests(sealed)
    live = uses_of(ledger, files)
    tombstones = ledger.db.read(sa.select(meta.c.value).where(meta.c.key.startswith("deleted:")))
    kept = (SealedUse(**use) for row in tombstones for use in json.loads(row.value).get(TOMBSTONE_FIELD, ()))
    every = sorted([*live, *(use for use in kept if files.intersection(use.files))], key=lambda use: use.time)
    measured = [use for use in every if use.reused_from is None]
    own = next((use for use in live if use.run == run), None)
    if own and own.reused_from:
        own = next((use for use in measured if use.run == own.reused_from), own)
    earlier = [use.run for use in measured if own is None or use.time < own.time]
    return {"used": own is not None, "second_look": bool(earlier), "earlier_runs": earlier}
