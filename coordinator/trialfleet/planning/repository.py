"""The parts of a plan that evolves a repository: the starting tree, and who may see and change which file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from trialfleet.planning.binding import Binder
from trialfleet_core.designs.evolve.proposals import DESCRIPTION, MAX_DESCRIPTION
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput, suggestion
from trialfleet_core.protocol.plan import Binding, EvolvePlan, Traits
from trialfleet_core.protocol.trees import matches
from trialfleet_core.space.options import Column
from trialfleet_core.study.evolve import Evolve
from trialfleet_core.study.git import git, read_tree
from trialfleet_core.study.pinned import Manifest
from trialfleet_workers.evaluators.reporting import SCORER
from trialfleet_workers.plugins.pinning import Pinning, StartingTree
from trialfleet_workers.proposers.blocks import marked_files
from trialfleet_workers.proposers.protection import IGNORES_ABOVE_KEY, RESTORE_KEY

COLUMNS = tuple(Column(name, "text", ("x" * MAX_DESCRIPTION,)) for name in DESCRIPTION)
"""The columns that a forecaster is bound with. They tell it how long descriptions can be."""

_KEY = "[evolve] repo"


def repository(evolve: Evolve, folder: Path) -> Path:
    if not (path := (folder / Path(evolve.repo).expanduser()).resolve()).is_dir():
        raise BadInput(f"{_KEY}: {evolve.repo} is not a folder; it must be in a git repository with a commit")
    return path


def bind_evolution(binder: Binder, evolve: Evolve) -> tuple[EvolvePlan, Binding]:
    """The plan's `evolve` and its evaluator.

    The study file is left out of the tree, so that committing a change to `rounds` measures nothing again.
    """
    repo = repository(evolve, binder.folder)
    contents: dict[str, bytes] = {}

    def keep(data: bytes) -> str:
        contents[name := digest(data)] = data
        return name

    own = binder.file.resolve() if binder.file else None
    without = [own.relative_to(repo).as_posix()] if own and own.is_relative_to(repo) else []
    try:
        tree = read_tree(str(repo), evolve.commit, binder.folder, keep, _KEY, without)
    except BadInput as error:
        raise BadInput(f"{error}. The run starts from a commit, so commit the files first") from None
    if (
        "refs/heads/trialfleet"
        in git(repo, "for-each-ref", "--format=%(refname)", key=_KEY).decode(errors="replace").split()
    ):
        raise BadInput(f'{_KEY} has a branch "trialfleet", so git cannot make "trialfleet/RUN"; rename it')
    start = StartingTree(repo, tree.files, contents)
    pinning = replace(binder.pinning("evaluator"), columns=(), start=start)
    evaluator = binder.evaluator(pinning)
    if "files" not in evaluator.traits.data:
        raise BadInput(f'[evolve] needs an evaluator that runs a program, not one of kind "{evaluator.kind}"')
    measured: Manifest = json.loads(binder.blobs[evaluator.traits.data["files"]])
    if scorer := evaluator.traits.data.get(SCORER):
        measured |= json.loads(binder.blobs[scorer["files"]])
    files = {name: file for name, file in tree.files.items() if name not in evaluator.sealed}
    visible = {name: file for name, file in files.items() if not matches(name, evolve.hidden)}
    _check_patterns(evolve, measured | evaluator.sealed, visible)
    _check_disjoint(evolve, measured | evaluator.sealed, binder.blobs)
    binder.warnings += _warnings(repo, evolve, tree.left_out, without, evaluator)
    closed = sorted({*measured, *evaluator.sealed, *tree.left_out, *without} - visible.keys())
    binder.warnings += _copy_warnings(files, visible, evolve, contents)
    if unseen := [*(files.keys() - visible.keys()), *evaluator.sealed]:
        history = git(repo, "rev-parse", "--absolute-git-dir", key=_KEY).decode().strip()
        binder.unseen |= {(repo / name).resolve() for name in (*unseen, history, ".trialfleet")}
    proposer = _bind_proposer(binder, evolve, replace(start, files=visible), closed, tree.commit)
    if unused := sorted(evolve.model_fields_set & {"features", "cells"} - evolve.grid.keys()):
        binder.warnings.append(f'[evolve] {unused[-1]} has no effect, unless parents = "archive"')
    keys: Json = {"parents": evolve.parents, **evolve.grid}
    return EvolvePlan(
        commit=tree.commit, tree=binder.keep(encode(files)), proposer=proposer, **keys
    ), evaluator


def _bind_proposer(
    binder: Binder, evolve: Evolve, start: StartingTree, closed: list[str], commit: str
) -> Binding:
    pinning: Pinning = replace(binder.pinning("proposer"), columns=(), start=start)

    def with_rules(traits: Traits) -> Traits:
        own = json.loads(pinning.blobs[traits.data["files"]]) if "files" in traits.data else {}
        for name in own:
            path = (binder.folder / name).resolve()
            if path.is_relative_to(start.root) and matches(
                path.relative_to(start.root).as_posix(), evolve.hidden
            ):
                raise BadInput(f'[proposer] files pins "{name}", which [evolve] hidden keeps from it')
        rules: Json = {"editable": evolve.editable, "hidden": evolve.hidden}
        rules |= {"closed": tuple(sorted({*closed, *own} - start.files.keys()))}
        if pinning.rules.limits_outside_keys or evolve.restore_protected:
            rules |= {RESTORE_KEY: evolve.restore_protected}
        if pinning.rules.ignores_above and (above := list(_ignores_above(start.root, commit))):
            rules |= {IGNORES_ABOVE_KEY: above}
        if evolve.blocks and pinning.rules.detailed_feedback:
            rules |= {"blocks": marked} if (marked := marked_files(pinning, evolve.editable)) else {}
        data = {**traits.data, "evolve": {**rules, "tree": pinning.keep(encode(pinning.starting_tree()))}}
        return traits.model_copy(update={"data": json.loads(encode(data))})

    return binder.bind("proposer", binder.study.proposer or {}, pinning, with_rules)


def _ignores_above(repo: Path, commit: str) -> Iterator[tuple[str, str]]:
    """For each `.gitignore` above the folder, nearest first: the path down to the folder, and its text."""
    prefix = git(repo, "rev-parse", "--show-prefix", key=_KEY).decode(errors="replace").removesuffix("\n")
    for parent in (folder := PurePosixPath(prefix)).parents:
        with suppress(BadInput):  # the commit has no such file
            text = git(repo, "cat-file", "blob", f"{commit}:{parent / '.gitignore'}", key=_KEY)
            yield str(folder.relative_to(parent)), text.decode(errors="replace")


def _copy_warnings(
    files: Manifest, visible: Manifest, evolve: Evolve, contents: Mapping[str, bytes]
) -> Iterator[str]:
    """A committed link is pinned as a copy, which may show a hidden file, or miss the edits to its target."""
    hidden = {file["digest"]: name for name, file in files.items() if name not in visible}
    editable = {file["digest"]: name for name, file in visible.items() if matches(name, evolve.editable)}
    for name, file in files.items():
        if not contents[same := file["digest"]].strip():
            continue
        if name in visible and same in hidden:
            yield f'"{name}" has the same contents as the hidden "{hidden[same]}", so the proposer sees them'
        elif same in editable and not matches(name, evolve.editable):
            yield f'"{name}" is pinned as a copy of "{editable[same]}", and will not follow edits to it'


def _check_patterns(evolve: Evolve, every: Manifest, visible: Manifest) -> None:
    """A misspelt `hidden` pattern would silently show the checks to the proposer."""
    for pattern in evolve.hidden:
        if not any(matches(name, [pattern]) for name in every):
            raise BadInput(
                f'[evolve] hidden: no committed file matches "{pattern}"{suggestion(pattern, every)}'
            )
    if not any(matches(name, evolve.editable) for name in visible):
        hint = suggestion(evolve.editable[0], visible)
        raise BadInput(f"[evolve] editable matches no committed file that the proposer can see{hint}")


def _check_disjoint(evolve: Evolve, files: Manifest, blobs: Mapping[str, bytes]) -> None:
    seen: dict[bytes, tuple[str, int]] = {}
    for name in dict.fromkeys(evolve.disjoint):
        if name not in files:
            raise BadInput(f'[evolve] disjoint: there is no committed file "{name}"{suggestion(name, files)}')
        for number, line in enumerate(blobs[files[name]["digest"]].splitlines(), 1):
            other, first = seen.setdefault(_case(line), (name, number))
            if line.strip() and other != name:
                raise BadInput(
                    f"[evolve] disjoint: line {number} of {name} is the same case as line {first} of {other}"
                )


def _case(line: bytes) -> bytes:
    """A line of JSON is the same case whatever its id, spacing or order of keys."""
    try:
        case = json.loads(line)
        return encode(
            {k: v for k, v in case.items() if k != "id"} or case if isinstance(case, dict) else case
        )
    except (ValueError, RecursionError):
        return line.strip()


def _warnings(
    repo: Path, evolve: Evolve, left_out: tuple[str, ...], without: list[str], evaluator: Binding
) -> list[str]:
    warnings = []
    edited = git(
        repo, "status", "--porcelain", "-uno", "--", ".", *(f":!{name}" for name in without), key=_KEY
    )
    if edited and evolve.commit == "HEAD":
        warnings.append("the repository has uncommitted changes; the run starts from HEAD, without them")
    if left_out:
        warnings.append(f"{_KEY}: submodules, and links to no file, are left out: {', '.join(left_out[:10])}")
    runs = [part for part in evaluator.settings.get("command", ())[1:2] if matches(part, evolve.editable)]
    if runs and not matches(runs[0], evolve.hidden) and SCORER not in evaluator.traits.data:
        warnings.append(
            f"the evaluator runs {runs[0]}, which is editable, so a candidate can print its own score; "
            "add a [scorer]"
        )
    return warnings
