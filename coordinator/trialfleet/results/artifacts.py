"""A run's artifacts: which evaluations left files, whether the files are still kept, and fetching them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trialfleet.ledger.artifact_folders import Folder, folders_with_ids
from trialfleet.results.history import History
from trialfleet_core.designs.findings import tie_breakers
from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput, Corrupt, suggestion
from trialfleet_core.protocol.artifacts import Artifact, Artifacts
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.trees import matches
from trialfleet_workers.artifacts.store import Store, checked, run_path, short, write_file

State = Literal["kept", "removed", "absent"]

WHY_GONE = {
    "removed": "removed by [artifacts] keep",
    "absent": "not in the bundle that the run was imported from",
}


@dataclass(frozen=True)
class EvaluationFiles:
    evaluation: Evaluation
    artifacts: Artifacts
    folder: Folder | None
    """`None` if the ledger has only their digests."""
    ledger: str
    """The ledger's UUID."""

    @property
    def state(self) -> State:
        return "absent" if self.folder is None else "removed" if self.folder.removed else "kept"

    @property
    def files(self) -> Sequence[Artifact]:
        return self.artifacts.files

    def read(self, name: str) -> Iterator[bytes]:
        """A file's contents in pieces. If it is missing or altered, `Corrupt` comes before its last piece."""
        option = self.evaluation.option.id
        if (file := next((one for one in self.files if one.name == name), None)) is None:
            hint = suggestion(name, [one.name for one in self.files])
            raise BadInput(f'option {option} left no file "{name:.200}"{hint}')
        if self.folder is None or self.folder.removed:
            raise BadInput(f"the files of option {option} were {WHY_GONE[self.state]}")
        return self._pieces(self.folder, file)

    def _pieces(self, folder: Folder, file: Artifact) -> Iterator[bytes]:
        try:
            yield from checked(
                Store(folder.store).read(f"{path_of(self.ledger, folder)}/{file.digest}"), file
            )
        except Corrupt as error:
            place = f'the artifact "{file.name}" of option {self.evaluation.option.id}'
            raise type(error)(f"{place} {error}") from None

    def to_json(self) -> Json:
        line = self.evaluation.to_json()
        shown = {key: line[key] for key in ("phase", "option", "params", "status", "metrics")}
        return shown | {"state": self.state, "artifacts": self.artifacts.listed()}


def path_of(ledger: str, folder: Folder) -> str:
    return f"{run_path(ledger, folder.made_by)}/{short(folder.id)}"


def files_of(history: History, evaluation: Evaluation) -> EvaluationFiles | None:
    """What one evaluation left, if anything."""
    return next(iter(_located(history, [evaluation])), None)


def ranked_files(history: History) -> list[EvaluationFiles]:
    """Every evaluation that left files, the best first. The best option's comes first, even if only its
    confirmation made it the best. Then come the others by their own measurement, and failures last."""
    found = _located(history, {one.key: one for one in (*history.repeats, *history.evaluations)}.values())
    if not found:
        return []
    plan, contenders = history.plan, {one.key for one in history.design.contenders(history.evaluations)}

    def rank(files: EvaluationFiles) -> tuple[object, ...]:
        one, outcome = files.evaluation, files.evaluation.outcome
        assert outcome
        grade, score = outcome.standing(plan.metrics)
        progress = outcome.steps[-1]["step"] if outcome.steps and not grade else 0
        return bool(grade) and one.key in contenders, grade, score, tie_breakers(outcome, plan), progress

    found.sort(key=lambda files: (files.evaluation.option.id, files.evaluation.key))
    found.sort(key=rank, reverse=True)
    best = history.findings["best"]
    of_best = (one for one in found if best and _succeeded(one, best["option"]) and one.state == "kept")
    first = next(of_best, None)
    return sorted(found, key=lambda files: files is not first)


def _succeeded(files: EvaluationFiles, option: str) -> bool:
    one = files.evaluation
    return one.option.id == option and one.outcome is not None and one.outcome.status == "ok"


def _located(history: History, evaluations: Iterable[Evaluation]) -> list[EvaluationFiles]:
    pairs = [(one, artifacts) for one in evaluations if (artifacts := history.artifacts(one))]
    ledger = history.ledger
    if ledger is None:
        return [EvaluationFiles(*pair, None, "") for pair in pairs]
    folders = folders_with_ids(ledger, {artifacts.folder for _, artifacts in pairs})
    return [EvaluationFiles(one, listing, folders.get(listing.folder), ledger.uuid) for one, listing in pairs]


def select(
    history: History, best: bool = False, option: str | None = None, top: int | None = None
) -> list[EvaluationFiles]:
    """Of the best option or the one named, a single evaluation. Otherwise the `top` that are kept, or all."""
    if best + (option is not None) + (top is not None) > 1:
        raise BadInput("choose only one of best, option and top")
    ranked = ranked_files(history)
    if not (ranked or history.plan.evaluator.settings.get("artifacts")):
        raise BadInput(
            f"{history.row.id} has no artifacts; name the files to keep in its study, as in "
            '[evaluator] artifacts = ["model.pt"]'
        )
    if best:
        if (found := history.findings["best"]) is None:
            raise BadInput(f"{history.row.id} has no best option, since none has succeeded within the limits")
        own = [one for one in ranked if _succeeded(one, found["option"])]
        return [_first_kept(history, found["option"], own, "the best option")]
    if option is not None:
        named = _option_id(history, option)
        return [_first_kept(history, named, [f for f in ranked if f.evaluation.option.id == named], "option")]
    return ranked if top is None else [one for one in ranked if one.state == "kept"][:top]


def _option_id(history: History, prefix: str) -> str:
    ids = sorted({one.option.id for one in history.evaluations if one.option.id.startswith(prefix)})
    if not ids:
        raise BadInput(f'{history.row.id} has measured no option whose id starts with "{prefix:.80}"')
    if len(ids) > 1:
        raise BadInput(f'"{prefix}" is the start of several options: {", ".join(ids[:10])}')
    return ids[0]


def _first_kept(history: History, option: str, own: Sequence[EvaluationFiles], what: str) -> EvaluationFiles:
    if own:
        return next((one for one in own if one.state == "kept"), own[0])
    one = next(one for one in history.evaluations if one.option.id == option)
    if one.inherited_from:
        raise BadInput(f"{what} {option} was measured by {one.inherited_from}, which kept no files of it")
    raise BadInput(f"{what} {option} left no files{why_no_files(history, [one])}")


def why_no_files(history: History, evaluations: Sequence[Evaluation]) -> str:
    """What the worker noted of the first evaluation that lacks a file, as the end of a sentence."""
    values = (history.results[one.key].value for one in evaluations if one.key in history.results)
    note = next(filter(None, (value.get("observed", {}).get("artifacts") for value in values)), None)
    return f": {note}" if note else ""


def fetch(
    history: History,
    folder: Path,
    best: bool = False,
    option: str | None = None,
    top: int | None = None,
    names: Sequence[str] = (),
) -> list[Path]:
    """Write the files of what `select` gives, or those of them that match `names`, and return their paths.

    The files of one option go straight into `folder`. Otherwise each evaluation gets a folder in it, named by
    its rank and its option.
    """
    chosen = select(history, best, option, top)
    if best or option is not None:
        places = [(chosen[0], folder)]
    else:
        kept = [one for one in chosen if one.state == "kept"]
        width = len(str(len(kept)))
        places = [(one, folder / f"{n:0{width}}-{_plain(one)}") for n, one in enumerate(kept, 1)]
    wanted = [
        (one, file, to) for one, to in places for file in one.files if not names or matches(file.name, names)
    ]
    if not wanted:
        known = sorted({file.name for one, _ in places for file in one.files})
        problem = (
            f'no file matches "{names[0]}"{suggestion(names[0], known)}' if known else "no files are kept"
        )
        raise BadInput(f"{history.row.id}: {problem}")
    for _, file, to in wanted:
        if not (to / file.name).parent.resolve().is_relative_to(folder.resolve()):
            raise BadInput(f"{to / file.name} would be written through a link that leads out of {folder}")
    return [write_file(to, file, one.read(file.name)) for one, file, to in wanted]


def _plain(files: EvaluationFiles) -> str:
    """An imported run could have any text as an option's id."""
    return "".join(filter(str.isalnum, files.evaluation.option.id))[:16]
