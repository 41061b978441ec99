"""The git branch of an evolve run's kept candidates. The same ledger always gives the same commits."""

import json
import logging
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

from trialfleet.ledger.fence import Listener
from trialfleet.ledger.records import LedgerWrite
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet.results.text import metric_values, number, span
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.lineage import ancestry, tips
from trialfleet_core.errors import BadInput, TrialfleetError
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.trees import Changes
from trialfleet_core.study.git import git
from trialfleet_core.study.pinned import Manifest

log = logging.getLogger("trialfleet.coordinator")

_EMAIL = "trialfleet@localhost"
_SUBJECT = 72


def branch_name(run: str) -> str:
    return f"trialfleet/{run}"


def kept(history: History) -> list[Candidate]:
    """The candidates that lead from the starting tree to the best one, each after its parents."""
    best = history.findings["best"]
    for keep in tips(history.picks, history.plan.metrics):
        if best and keep.option.id == best["option"]:
            return ancestry(keep, history.picks)
    return []


def update_branch(ledger: Ledger, run: str) -> None:
    """Bring a run's branch up to date, if it evolves a repository that is on this machine."""
    for last in (False, True):  # a coordinator and a `wait` may write the branch at the same moment
        try:
            row = ledger.run(run)
            if (repo := row.config.get("repo")) and Path(repo).is_dir():
                write_branch(History(ledger, row), Path(repo))
            return
        except TrialfleetError as error:  # nothing is lost: `trialfleet branch` can write it later
            if last:
                log.warning("%s", error)


def branch_listener(ledger: Ledger, run: str) -> Listener:
    def listen(changes: LedgerWrite) -> None:
        if any(receipt.phase in ("decide", "review", "verdict") for receipt in changes.receipts):
            update_branch(ledger, run)

    return listen


def write_branch(history: History, repo: Path) -> int:
    """Point the run's branch in `repo` at its keeps, and return how many there are.

    A repository that lacks the starting commit gets the starting tree from the ledger as a first commit.
    """
    evolve, branch = history.plan.evolve, branch_name(history.row.id)
    if evolve is None:
        raise BadInput(f"{history.row.id} does not evolve a repository, so it has no branch")

    def ask(*arguments: str, stdin: bytes = b"") -> str:
        return git(repo, *arguments, key=f"the branch {branch}", stdin=stdin).decode(errors="surrogateescape")

    ref = f"refs/heads/{branch}"
    tip, _, rest = ask(
        "for-each-ref", "--format=%(objectname) %(committeremail) %(worktreepath)", ref
    ).partition(" ")
    committer, _, checked_out = rest.strip().partition(" ")
    if checked_out or (tip and tip != evolve.commit and committer != f"<{_EMAIL}>"):
        raise BadInput(f"the branch {branch} is checked out or has commits of yours, so it is left as it is")
    has_start = "missing" not in ask("cat-file", "--batch-check", stdin=f"{evolve.commit}\n".encode())
    prefix = ask("rev-parse", "--show-prefix").removesuffix("\n") if has_start else ""
    keeps, writer = kept(history), _Writer(history, ref, prefix)
    start: Manifest = json.loads(history.payload(evolve.tree))
    stream = [f"reset {ref}\n".encode(), f"from {evolve.commit}\n".encode() * has_start]
    if not has_start:
        stream += writer.commit(
            f"The starting tree\n\nIt was commit {evolve.commit}.\n", history.receipts[0], start
        )
    root = evolve.commit if has_start else ":1"
    ask("fast-import", "--quiet", "--force", stdin=b"".join([*stream, *writer.keeps(keeps, start, root)]))
    return len(keeps)


class _Writer:
    """Commands for `git fast-import`."""

    def __init__(self, history: History, ref: str, prefix: str) -> None:
        self._history, self._ref, self._prefix = history, ref, prefix

    def keeps(self, keeps: list[Candidate], start: Manifest, root: str) -> Iterator[bytes]:
        """A candidate with two parents is a merge. `root` names the commit of the starting tree."""
        receipts, marks = self._decided_by(), {one.name: mark for mark, one in enumerate(keeps, 2)}
        trees: dict[str | None, Changes] = {None: {}}
        for keep in keeps:
            before = trees[keep.parent]
            after = trees[keep.name] = json.loads(self._history.payload(str(keep.option.params["tree"])))
            files = {name: after.get(name, start.get(name)) for name in {*before, *after}}
            step = {name: file for name, file in files.items() if file != before.get(name, start.get(name))}
            receipt = receipts.get(keep.name, self._history.receipts[0])
            parents = [root] * (keep.parent is None) + [f":{marks[name]}" for name in keep.parents]
            yield from self.commit(self._message(keep, receipt), receipt, step, marks[keep.name], parents)

    def _decided_by(self) -> dict[str, Receipt]:
        """For each candidate that this run decided on, the receipt that first did."""
        found: dict[str, Receipt] = {}
        for receipt, output in self._history.picking_outputs():
            listed = [
                *output.get("decisions", ()),
                *(one.get("extra", {}) for one in output.get("picks", ())),
            ]
            for details in (one for one in listed if one.get("decision")):
                found.setdefault(details["candidate"], receipt)
        return found

    def commit(
        self, message: str, receipt: Receipt, files: Changes, mark: int = 1, parents: Sequence[str] = ()
    ) -> Iterator[bytes]:
        """Its date is the receipt's, so the same ledger always gives the same commits."""
        when = int(datetime.fromisoformat(receipt.at).timestamp())
        yield f"commit {self._ref}\nmark :{mark}\ncommitter trialfleet <{_EMAIL}> {when} +0000\n".encode()
        yield _data(message.encode(errors="replace"))
        yield from (f"{word} {one}\n".encode() for word, one in zip(("from", "merge"), parents, strict=False))
        for name, file in sorted(files.items(), key=lambda entry: (entry[1] is not None, entry[0])):
            path = "".join(f"\\{byte:03o}" for byte in (self._prefix + name).encode(errors="surrogateescape"))
            if file is None:
                yield f'D "{path}"\n'.encode()
            else:
                yield f'M {755 if file["executable"] else 644} inline "{path}"\n'.encode()
                yield _data(self._history.payload(file["digest"]))

    def _message(self, keep: Candidate, receipt: Receipt) -> str:
        words = "".join(c if c.isprintable() else " " for c in keep.hypothesis).split()
        hypothesis = " ".join(words) or "No hypothesis was given"
        lines = (
            [hypothesis]
            if len(hypothesis) <= _SUBJECT
            else [f"{hypothesis[: _SUBJECT - 3]}...", "", hypothesis]
        )
        lines += [
            "",
            *self._evidence(keep),
            "",
            f"Trialfleet-Run: {self._history.row.id}",
            f"Trialfleet-Candidate: {keep.name}",
            f"Trialfleet-Receipt: {receipt.hash}",
        ]
        return "\n".join(lines) + "\n"

    def _evidence(self, keep: Candidate) -> list[str]:
        metrics, retest = self._history.plan.metrics, keep.retest
        if not (retest and keep.precedence):
            return [
                f"Proposed in {keep.origin}. It was never the best tree, but a later one was built on it.",
                f"Measured: {metric_values(keep.estimate.metrics, metrics)}",
            ]
        assert retest.gain is not None
        fresh = (
            f" ({span(retest.interval)}), from {retest.n} fresh measurements of each"
            if retest.interval and retest.n
            else ""
        )
        return [
            f"Kept in {keep.origin}: {keep.why}.",
            f"Before: {metric_values(retest.incumbent, metrics)}",
            f"After:  {metric_values(retest.metrics, metrics)}",
            f"Gain:   {number(retest.gain)}{fresh}",
        ]


def _data(data: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(data), data)
