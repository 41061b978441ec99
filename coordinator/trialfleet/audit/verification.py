"""Checking a recorded run: its chain, every payload and result, and the order of phases.

It also checks that nothing was measured before the receipt for its pick, and that no forecaster could
read outcomes other than its evidence. It derives nothing again, so it works for runs of any release.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from trialfleet.ledger.records import ACTIVE, State
from trialfleet.ledger.store import chunks
from trialfleet.results.history import History
from trialfleet_core.digests import Json, digest
from trialfleet_core.errors import Corrupt
from trialfleet_core.protocol.lane import TELL
from trialfleet_core.protocol.receipts import Receipt, receipt_hash
from trialfleet_core.protocol.tasks import Job, task_key
from trialfleet_core.space.options import Catalogue, fold


@dataclass(frozen=True)
class Verified:
    receipts: int
    payloads: int
    results: int
    head: str


def verify(history: History, head: str | None = None, sealed: bool = True) -> Verified:
    """Raise `Corrupt`, naming the first place that is wrong.

    `head` is a hash that was noted earlier. `sealed` is false if the source has only sealed files' digests.
    """
    receipts = history.receipts
    _check_chain(receipts)
    _check_ends(history, head)
    verifier = _Verifier(history, sealed)
    for some in chunks(receipts, 64):
        bodies = history.source.payloads(
            {name for receipt in some for name in (receipt.input, receipt.output)}
        )
        for receipt in some:
            verifier.receipt(receipt, bodies)
    verifier.finish()
    return Verified(len(receipts), len(verifier.payloads), len(verifier.results), receipts[-1].hash)


def _check_chain(receipts: list[Receipt]) -> None:
    if not receipts:
        raise Corrupt("receipt 0 is missing: the run has no receipts")
    for seq, receipt in enumerate(receipts):
        if receipt.seq != seq:
            raise Corrupt(f"receipt {seq} is missing: {receipt.place} stands in its place")
        if receipt.hash != _hash(receipt):
            raise Corrupt(f"{receipt.place} has been edited or moved: its hash does not match its contents")
        if receipt.prev != (receipts[seq - 1].hash if seq else None):
            raise Corrupt(f"{receipt.place} does not follow the receipt before it")
        concluded = receipts[seq - 1].phase == "verdict" and receipt.phase != TELL
        if seq and (receipt.epoch < receipts[seq - 1].epoch or concluded):
            raise Corrupt(f"{receipt.place} was written by a former owner, or after the verdict")


def _hash(receipt: Receipt) -> str | None:
    try:
        return receipt_hash(receipt.to_json())
    except ValueError:  # a value that canonical JSON cannot represent
        return None


def _check_ends(history: History, kept: str | None) -> None:
    row, first, last = history.row, history.receipts[0], history.receipts[-1]
    hashes = {receipt.hash for receipt in history.receipts}
    if first.phase != "study" or first.input != row.plan or not row.id.endswith(f"-{first.input[:8]}"):
        raise Corrupt(f"{first.place} is not the study of {row.id}")
    if kept is not None and kept not in hashes:
        raise Corrupt(
            f"the head {kept} is not in the chain, which ends at {last.place}: it was cut or rewritten"
        )
    grown = row.state in ACTIVE and row.head in hashes  # since the run's row was read
    if (row.head != last.hash and not grown) or (row.state == State.FINISHED and last.phase != "verdict"):
        raise Corrupt(
            f"the chain ends at {last.place}, which is not the run's head: later receipts are missing"
        )


class _Verifier:
    def __init__(self, history: History, with_sealed: bool) -> None:
        self._history, self._with_sealed = history, with_sealed
        self.results = {
            result.key: (result, after) for result, after in history.source.results(history.row.id)
        }
        self.payloads: dict[str, str] = {}
        """Each payload that the run refers to, with the first place that does."""
        self._read: set[str] = set()
        self._last: dict[int | None, Receipt] = {}
        self._known: dict[int | None, Receipt] = {}
        """Each lane's last receipt, and its last of a phase that the design's order names."""
        self._picked: dict[str, int] = {}
        """For each evaluation's key, the first receipt that allows it."""
        self._told: dict[str, int] = {}
        """For each key that a sheet names, the first receipt that does."""
        self._bound: set[str] = set()
        self._jobs: set[str] = set()
        self._sealed: set[str] = set()
        self._chosen = self._joined = False

    def receipt(self, receipt: Receipt, bodies: dict[str, bytes]) -> None:
        given, made = (self._body(name, bodies, receipt.place) for name in (receipt.input, receipt.output))
        try:
            self._phase(receipt, json.loads(given), json.loads(made))
        except (KeyError, TypeError, ValueError) as error:
            raise Corrupt(f"{receipt.place} has a payload of the wrong form ({error!r:.100})") from None

    def _body(self, name: str, bodies: dict[str, bytes], place: str) -> bytes:
        if name not in bodies:
            raise Corrupt(f"{place}: the payload {name} is missing")
        if digest(bodies[name]) != name:
            raise Corrupt(f"{place}: the payload {name} has been edited")
        self._read.add(name)
        self.payloads.setdefault(name, place)
        return bodies[name]

    def _fetch(self, name: str, place: str) -> bytes:
        return self._body(name, self._history.source.payloads([name]), place)

    def _refer(self, names: Any, place: str) -> None:
        for name in names:
            self.payloads.setdefault(name, place)

    def _phase(self, receipt: Receipt, given: Json, made: Json) -> None:
        self._check_order(receipt, given.get("after", []))
        self._refer([*given.get("payloads", ()), *made.get("payloads", ())], receipt.place)
        if receipt.phase == "study":
            self._sealed = set(made["sealed"])
            return self._refer(made["sealed"] if self._with_sealed else (), receipt.place)
        for (job, label, args), bound in zip(given["tasks"], made["results"], strict=True):
            key = task_key(job, label, args)
            self._check_result(receipt, key, bound)
            self._check_task(receipt, key, job)
        for key in [*(pick["key"] for pick in made.get("picks", ())), *made.get("retests", ())]:
            self._picked.setdefault(key, receipt.seq)
        self._chosen |= receipt.phase == "choose"
        if receipt.phase == TELL:
            self._check_sheet(receipt, made)
        return None

    def _check_sheet(self, receipt: Receipt, made: Json) -> None:
        """A sheet takes the run back to before its verdict, and if it "resumes", back into its search."""
        history = self._history
        if not (history.design.paced and history.plan.evaluator.traits.manual):
            raise Corrupt(f"{receipt.place} is a lab sheet, which this run does not take")
        for row in made["rows"]:
            self._told.setdefault(row.get("replaces", row["key"]), receipt.seq)
        if made.get("resumes"):
            self._joined, self._last = False, {None: receipt}
            search = replace(self._known[0], phase="allocate")
            self._known = {None: history.receipts[0], 0: search}
        elif self._known[None].phase == "verdict":
            self._known[None] = history.receipts[0]

    def _check_order(self, receipt: Receipt, after: list[str]) -> None:
        lane = receipt.replicate
        before = self._last.get(lane, self._last.get(None))
        expected = [before.output] if before else []
        if lane is None and not self._joined and len(self._last) > 1:
            self._joined = True
            expected = [self._last[replicate].output for replicate in sorted(set(self._last) - {None})]  # type: ignore[type-var]
        if after != expected or (lane is not None and self._joined):
            raise Corrupt(f"{receipt.place} is not linked to the phase before it")
        self._last[lane] = receipt
        if (follows := self._history.design.phase_order.get(receipt.phase)) is not None:
            known = self._known.get(lane)
            phase, round = (known.phase, known.round or 0) if known else (None, 0)
            if follows.get(phase) != (receipt.round or 0) - round:
                raise Corrupt(
                    f"{receipt.place} is out of order: it follows {known.place if known else 'nothing'}"
                )
            self._known[lane] = receipt

    def _check_result(self, receipt: Receipt, key: str, bound: list[Any]) -> None:
        if key not in self.results:
            raise Corrupt(f"{receipt.place}: the result of task {key} is missing")
        result, after = self.results[key]
        if result.bound != bound or digest(result.body) != bound[0] or after >= receipt.seq:
            raise Corrupt(f"{receipt.place}: the result of task {key} has been edited")
        if key not in self._bound and b'"blobs":' in result.body:
            self._refer(result.value.get("blobs", {}).values(), f"{receipt.place}, result of task {key}")
        self._bound.add(key)

    def _check_task(self, receipt: Receipt, key: str, name: str) -> None:
        if name not in self._jobs:
            self._jobs.add(name)
            self._check_job(receipt, Job.decode(self._fetch(name, receipt.place)))
        job = self._history.job(name)
        if job.plugin.sealed and not (self._chosen and receipt.phase == "confirm"):
            raise Corrupt(f"{receipt.place}: task {key} carries sealed files before the winner was chosen")
        if job.action == "evaluate" and key not in self._picked:
            raise Corrupt(f"{receipt.place}: no earlier receipt picks task {key}")

    def _check_job(self, receipt: Receipt, job: Job) -> None:
        plan = self._history.plan
        if self._sealed.intersection(job.plugin.needs):
            raise Corrupt(f"{receipt.place}: a task carries a sealed file among its ordinary ones")
        if job.role not in ("forecaster", "allocator"):
            return
        columns = Catalogue.decode(self._fetch(job.catalogue, receipt.place)).columns if job.catalogue else ()
        if {fold(column.name) for column in columns} & {fold(metric.name) for metric in plan.metrics} or (
            plan.evaluator.traits.recorded and job.needs.intersection(plan.evaluator.needs)
        ):
            raise Corrupt(f"{receipt.place}: a {job.role} could read outcomes")

    def finish(self) -> None:
        last = self._history.receipts[-1]
        for key, (result, after) in self.results.items():
            if key not in self._bound and (digest(result.body) != result.digest or last.phase == "verdict"):
                raise Corrupt(f"the result of task {key} has been edited or added: no receipt binds it")
            self._check_picked_first(key, after, "was recorded")
        for key, seq in self._told.items():
            self._check_picked_first(key, seq, "was told")
        for attempt in self._history.attempts:
            for key in attempt.tasks:
                self._check_picked_first(key, attempt.after_seq, f"was sent, in attempt {attempt.number},")
            for task_error in attempt.task_errors:
                self._refer(task_error.blobs.values(), f"attempt {attempt.number}")
        for some in chunks([name for name in self.payloads if name not in self._read], 64):
            bodies = self._history.source.payloads(some)
            for name in some:
                self._body(name, bodies, self.payloads[name])

    def _check_picked_first(self, key: str, after: int, happened: str) -> None:
        if after < self._picked.get(key, after):
            place = self._history.receipts[self._picked[key]].place
            raise Corrupt(f"task {key} {happened} before {place} picked it")
