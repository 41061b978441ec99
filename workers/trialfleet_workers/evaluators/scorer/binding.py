"""Dividing a study's files between the evaluator's sandbox and the scorer's."""

import json
import posixpath
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from glob import escape
from pathlib import Path

from trialfleet_core.digests import digest, encode
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.trees import matches
from trialfleet_core.study.pinned import Manifest, match_files
from trialfleet_workers.evaluators.reporting import SCORER, ReportingProgram
from trialfleet_workers.evaluators.scorer.program import Scorer
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs import unpinned


def bind_with_scorer(evaluator: ReportingProgram, pinning: Pinning, bind: Callable[[], Traits]) -> Traits:
    """`bind` binds the evaluator as if it had no scorer. Then it loses the files that are the scorer's."""
    scorer, theirs = _parse(evaluator, pinning), replace(pinning, place=SCORER)
    if scorer.sealed:
        evaluator.seal(scorer.sealed, theirs)
    traits = bind()
    pinned: Manifest = json.loads(pinning.blobs.pop(traits.data["files"]))
    own = _own_files(scorer, pinned, theirs)
    secret = _secret_files(evaluator, scorer, pinned, own, pinning)
    candidates = {name: file for name, file in pinned.items() if name not in secret}
    manifest = _shared_files(scorer, candidates, pinning) | own | secret

    _refuse_reachable(evaluator, scorer, secret, pinning)
    _refuse_inputs(scorer, {*own, *secret, *pinning.sealed})
    pinning.warnings += _warnings(evaluator, candidates, own, secret, pinning)
    committed = pinning.start.files if pinning.start else {}
    pinning.answers |= {pinning.folder / name for name in secret if name not in committed}
    data = scorer.data_for(manifest, theirs) | {
        "settings": scorer.model_dump(mode="json", exclude_defaults=True),
        "has_sealed": bool(pinning.sealed),
    }
    return traits.model_copy(
        update={
            "data": traits.data | {"files": pinning.keep(encode(candidates)), SCORER: data},
            "prepares": traits.prepares or scorer.sandbox.uses_image,
        }
    )


def _parse(evaluator: ReportingProgram, pinning: Pinning) -> Scorer:
    """By default the scorer has the same kind of sandbox as the evaluator."""
    table = pinning.study.scorer or {}
    if table.get("isolation", evaluator.isolation) == evaluator.isolation:
        table = {"isolation": evaluator.isolation, "image": evaluator.image} | table
    scorer = Scorer.parse(table, SCORER)
    scorer.check_keys(SCORER)
    scorer.check_patterns(replace(pinning, place=SCORER))
    for key in (key for key in ("patterns", "metrics_file") if getattr(evaluator, key)):
        raise BadInput(
            f"[evaluator] {key} is not read, as only the scorer gives metrics; move it to [scorer]"
        )
    return scorer


def _own_files(scorer: Scorer, pinned: Manifest, pinning: Pinning) -> Manifest:
    """Its `files`, and the scripts that its command names. A committed file is taken from its commit."""
    scripts = [name for name in unpinned.named_scripts(scorer.command) if not name.startswith("../")]
    scripts = [name for name in scripts if not matches(name, [*scorer.inputs, *scorer.relative_mounts])]
    committed = {name: file for name, file in pinned.items() if matches(name, [*scorer.files, *scripts])}
    patterns = [
        *(escape(name) for name in scripts if name not in pinned and (pinning.folder / name).is_file()),
        *(one for one in scorer.files if _is_on_disk(one, pinning) or not _named(committed, [one])),
    ]
    own = pinning.files(patterns, without=[*scorer.relative_mounts, *committed]) | committed
    sealed = {file["digest"]: name for name, file in pinning.sealed.items() if file["digest"] != digest(b"")}
    for name in (name for name, file in own.items() if file["digest"] in sealed):
        raise BadInput(
            f'[scorer] "{name}" has the same contents as the sealed file "{sealed[own[name]["digest"]]}", '
            "so the search would be scored on it; seal or remove it"
        )
    return own


def _is_on_disk(pattern: str, pinning: Pinning) -> bool:
    try:
        return bool(match_files(pinning.folder, [pattern], "[scorer] files"))
    except BadInput:
        return False


def _named(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    return [name for name in names if matches(name, patterns)]


def _secret_files(
    evaluator: ReportingProgram, scorer: Scorer, pinned: Manifest, own: Manifest, pinning: Pinning
) -> Manifest:
    """The files that only the scorer gets.

    In an evolved repository `hidden` decides, since the proposer sees every other committed file. Otherwise
    a file of the scorer's is shared only if the evaluator's `files` has its name or the same pattern.
    """
    shared = [one for one in evaluator.files if one in scorer.files or one in own]
    committed = pinning.start.files if pinning.start else {}
    secret = {name: file for name, file in own.items() if name not in committed and not matches(name, shared)}
    hidden = pinning.study.evolve.hidden if pinning.study.evolve else ()
    return secret | {name: file for name, file in (own | pinned).items() if matches(name, hidden)}


def _shared_files(scorer: Scorer, candidates: Manifest, pinning: Pinning) -> Manifest:
    """The scorer has the evaluator's files as they were pinned, without those that a candidate supplies."""
    editable = pinning.study.evolve.editable if pinning.study.evolve else ()
    fixed = {name: file for name, file in candidates.items() if not matches(name, editable)}
    replaced = set(_named(fixed, scorer.inputs))
    if unnamed := sorted(replaced.difference(scorer.inputs)):
        pinning.warnings.append(
            f'[scorer] inputs matches the pinned "{unnamed[0]}", so the scorer gets it as the evaluator left '
            "it; narrow the pattern if the scorer must trust that file"
        )
    return {name: file for name, file in fixed.items() if name not in replaced}


def _refuse_reachable(
    evaluator: ReportingProgram, scorer: Scorer, secret: Manifest, pinning: Pinning
) -> None:
    if needed := [name for name in evaluator.own_scripts() if name in secret]:
        raise BadInput(
            f'[evaluator] runs "{needed[0]}", which only the scorer has; let it run a program that is '
            "neither hidden nor among the scorer's files, and that writes the scorer's inputs"
        )
    root = pinning.start.root if pinning.start else pinning.folder
    sealed = [root / name for name in pinning.sealed]
    # The ledger and git's objects hold copies of the files.
    copies = [root / ".git", pinning.folder / ".trialfleet"] if secret or sealed else []
    hidden = [*(folder / name for name in secret for folder in {root, pinning.folder}), *sealed, *copies]
    for place, program, paths in (("evaluator", evaluator, hidden), (SCORER, scorer, sealed)):
        existing = sorted(path.resolve() for path in paths if path.exists() or path in copies[1:])
        for shown in (*program.mounts, *program.sandbox.shows):
            if seen := _overlapping(existing, (pinning.folder / shown).resolve()):
                raise BadInput(
                    f"[{place}] would see {seen} under {shown}, and that holds the scorer's or sealed files; "
                    "mount less, or move it"
                )


def _overlapping(paths: Sequence[Path], folder: Path) -> Path | None:
    return next((one for one in paths if one.is_relative_to(folder) or folder.is_relative_to(one)), None)


def _refuse_inputs(scorer: Scorer, own: Collection[str]) -> None:
    """A script imports from its own folder first, so a module that is left there would run in the scorer."""
    scripts = unpinned.named_scripts(scorer.command)
    if runs := _named(unpinned.named_scripts(scorer.command[:2]), scorer.inputs):
        raise BadInput(f'[scorer] runs "{runs[0]}", which is one of its inputs, so it could print any score')
    folders = {posixpath.dirname(name) for name in scripts if name in own} or {""}
    modules = [posixpath.join(folder, name) for folder in folders for name in ("any.py", "any/__init__.py")]
    for pattern in scorer.inputs:
        if posixpath.normpath(pattern) in own:
            raise BadInput(f'[scorer] inputs has "{pattern}", which is one of its own files; rename one')
        if _named(modules, [pattern]):
            raise BadInput(
                f'[scorer] inputs has "{pattern}", which lets a candidate put code where the scorer imports '
                'it; name the files, or a folder of their own, as in "out/**"'
            )


def _warnings(
    evaluator: ReportingProgram, candidates: Manifest, own: Manifest, secret: Manifest, pinning: Pinning
) -> Iterator[str]:
    if not evaluator.sandbox.confines:
        yield (
            f'[evaluator] is not confined (isolation = "{evaluator.isolation}"), so it can read the '
            'scorer\'s files from the disk; set isolation = "bubblewrap" or "podman" for it'
        )
    if shared := sorted(own.keys() - secret.keys()):
        remedy = "add it to [evolve] hidden" if pinning.start else "remove it from [evaluator] files"
        yield f'the evaluator can read the scorer\'s "{shared[0]}"; if that is a secret, {remedy}'
    if not pinning.start:  # An evolved repository's copies of hidden files have a warning of their own.
        names = {
            file["digest"]: name for name, file in secret.items() if pinning.blobs[file["digest"]].strip()
        }
        for name in (name for name, file in candidates.items() if file["digest"] in names):
            yield f'[evaluator] "{name}" is a copy of the scorer\'s "{names[candidates[name]["digest"]]}"'
    if pinning.study.prune:
        yield "[prune] goes by the steps that the evaluator reports itself, which the scorer does not check"
