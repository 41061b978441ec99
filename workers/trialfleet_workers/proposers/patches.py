"""The propose task: what the proposer may see, and the patch that its edits amount to."""

import json
import re
from collections.abc import Iterator, Mapping
from difflib import unified_diff
from pathlib import PurePosixPath

from trialfleet_core.digests import Json, digest
from trialfleet_core.evolve.decisions import Decision, Ruling
from trialfleet_core.evolve.trees import changed, matches
from trialfleet_core.files import Manifest, Pinned
from trialfleet_core.outcomes import MAX_NOTES
from trialfleet_core.protocol.proposals import MAX_DESCRIPTION
from trialfleet_core.tasks import Job
from trialfleet_workers.context import Context
from trialfleet_workers.proposers.interface import Proposer, ProposeRequest
from trialfleet_workers.sandboxes.workspace import File

MAX_PATCH_BYTES = 8 * 2**20
MAX_PATCH_FILES = 1000
MAX_DIFF_LINES = 10_000
"""Comparing lines is quadratic at worst, so a longer file is only said to have changed."""

# A name that is `seed`, ends in `_seed` or is `random_state`, and the number that it is given.
_SEED = re.compile(rb"""(?i)((?:(?<![a-z])seed|random_state)["']?\s*(?::\s*int\s*)?[=(:]\s*)\d+""")

Edits = Mapping[str, File | None]


def propose_request(job: Job, args: Json, context: Context) -> ProposeRequest:
    rules, briefing = context.data["evolve"], json.loads(context.blob(args["briefing"]))
    files = changed(context.parsed(rules["tree"], json.loads), args["changes"])
    seen = (briefing["history"], briefing["best"], job.metrics, args["seed"])
    return ProposeRequest(files, args["changes"], rules["editable"], *seen)


def propose(plugin: Proposer, request: ProposeRequest, context: Context) -> Json:
    """The result has `changes` if the candidate can be measured, and a `decision` if it cannot."""
    draft = plugin.propose(request, context)
    value: Json = {"hypothesis": draft.hypothesis[:MAX_NOTES]}
    edits = {n: file for n, file in sorted(draft.edits.items()) if _pinned(file) != request.files.get(n)}
    ruling = draft.ruling
    if len(edits) > MAX_PATCH_FILES or sum(len(f.data) for f in edits.values() if f) > MAX_PATCH_BYTES:
        limit = f"{MAX_PATCH_FILES:,} files or {MAX_PATCH_BYTES >> 20} MB"
        ruling = ruling or Ruling(Decision.INVALID, f"it changes more than {limit}")
    elif edits:
        before = {n: _file(request.files[n], context) if n in request.files else None for n in edits}
        patch = "".join(line for name in edits for line in _diff(name, before[name], edits[name]))
        context.attachments["patch"] = patch.encode(errors="replace")
        value["excerpt"] = context.attachments["patch"].decode()[:MAX_DESCRIPTION]
        ruling = (
            ruling or _forbidden(edits, request.files, context.data["evolve"]) or _reseeded(before, edits)
        )
    if ruling or not edits:
        ruling = ruling or Ruling(Decision.REJECT, "it changes nothing")
        return {**value, "decision": ruling.decision.value, "why": ruling.why}
    context.attachments |= {f"file:{name}": file.data for name, file in edits.items() if file}
    start: Manifest = context.parsed(context.data["evolve"]["tree"], json.loads)
    changes = {**request.changes, **{name: _pinned(file) for name, file in edits.items()}}
    return {**value, "changes": {name: file for name, file in changes.items() if file != start.get(name)}}


def _pinned(file: File | None) -> Pinned | None:
    return None if file is None else Pinned(digest=digest(file.data), executable=file.executable)


def _file(pinned: Pinned, context: Context) -> File:
    return File(context.blob(pinned["digest"]), pinned["executable"])


def _forbidden(edits: Edits, files: Manifest, rules: Json) -> Ruling | None:
    """`closed` names the files that the evaluator has and the proposer cannot see."""
    closed = set(rules["closed"])
    taken = closed | {name for name in (*files, *edits) if edits.get(name, True) is not None}
    folders = {str(parent) for name in taken for parent in PurePosixPath(name).parents}
    for name in edits:
        parts = name.casefold().split("/")
        if (
            not name.isprintable()
            or {"", ".", "..", ".git"} & set(parts)
            or max(map(len, map(str.encode, parts))) > 255
        ):
            problem = "no patch may touch"
        elif name in closed or matches(name, rules["hidden"]) or not matches(name, rules["editable"]):
            problem = "is not editable"
        elif edits[name] and (name in folders or taken.intersection(map(str, PurePosixPath(name).parents))):
            problem = "would be both a file and a folder"
        else:
            continue
        return Ruling(Decision.INVALID, f"it changes {name!r:.200}, which {problem}")
    return None


def _reseeded(before: Edits, after: Edits) -> Ruling | None:
    """A lucky seed written into the code stays lucky however often it is measured, so it never is."""
    for name, new in after.items():
        old = before[name]
        if not (old and new and old.data != new.data) or _SEED.sub(rb"\1", old.data) != _SEED.sub(
            rb"\1", new.data
        ):
            return None
    return Ruling(Decision.REJECT, "it changes only a random seed")


def _diff(name: str, old: File | None, new: File | None) -> Iterator[str]:
    sides = [file.data if file else b"" for file in (old, new)]
    names = [f"{side}/{name}" if file else "/dev/null" for side, file in (("a", old), ("b", new))]
    yield f"diff --git a/{name} b/{name}\n"
    if old and new and old.executable != new.executable:
        yield from (
            f"{age} mode {100755 if f.executable else 100644}\n" for age, f in (("old", old), ("new", new))
        )
    if any(b"\0" in data or data.count(b"\n") > MAX_DIFF_LINES for data in sides):
        yield f"Files {names[0]} and {names[1]} differ\n"
        return
    a, b = (re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="replace")) for data in sides)
    for line in unified_diff(a, b, names[0], names[1]):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
