"""The propose task: builds the proposer's request, checks its edits, and turns them into a patch."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import unified_diff
from pathlib import PurePosixPath

from trialfleet_core.designs.evolve.decisions import Decision, Ruling
from trialfleet_core.designs.evolve.feedback import MAX_DIFF
from trialfleet_core.digests import Json
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.cases import clipped
from trialfleet_core.protocol.outcomes import MAX_NOTES
from trialfleet_core.protocol.tasks import Job
from trialfleet_core.protocol.trees import changed
from trialfleet_core.study.pinned import Manifest, Pinned
from trialfleet_workers.gateway.settings import OVER_BUDGET
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.proposers.blocks import outside_blocks
from trialfleet_workers.proposers.interface import Draft, Proposer, ProposeRequest, pinned
from trialfleet_workers.proposers.merging import merge_trees
from trialfleet_workers.proposers.protection import RESTORE_KEY, is_protected, will_restore
from trialfleet_workers.sandboxes.workspace import File

MAX_PATCH_BYTES = 8 * 2**20
MAX_PATCH_FILES = 1000
MAX_NAMED = 5
MAX_NAME_BYTES, MAX_PATH_BYTES = 255, 800
"""Longer paths are invalid, since failing to write one would pause the run. PATH_MAX can be only 1,024."""
MAX_DIFF_LINES, MAX_DIFF_BYTES = 10_000, 2**20
"""A diff can take quadratic time, so for a longer file the patch only says that it differs."""

# Matches a number given to a name that ends in "seed", or to a well-known random number generator.
_SEED = re.compile(
    rb"((?:(?<![A-Za-z])(?:seed|SEED)|Seed|random_state|RandomState|Random|default_rng|PRNGKey|srand)"
    rb"""["']?\s*(?::\s*int\s*)?[=(:]\s*)\d+"""
)

Edits = Mapping[str, File | None]


def propose_request(job: Job, args: Json, context: Context) -> ProposeRequest:
    rules, briefing = context.data["evolve"], json.loads(context.blob(args["briefing"]))
    files = changed(context.parsed(rules["tree"], json.loads), args["changes"])
    seen = (briefing.pop("history"), briefing.pop("best"), job.metrics, args["seed"], context.steering)
    details = briefing | ({"blocks": rules["blocks"]} if "blocks" in rules else {})
    request = ProposeRequest(files, args["changes"], rules["editable"], *seen, details=details)
    return _with_second_parent(request, args["merge"], context) if "merge" in args else request


def _with_second_parent(request: ProposeRequest, merge: Json, context: Context) -> ProposeRequest:
    """If the parents conflict, the proposer gets the second one's diff from their common ancestor."""
    start, told = context.parsed(context.data["evolve"]["tree"], json.loads), request.details["second_parent"]
    base, donor = changed(start, merge["base"]), changed(start, merge["donor"])
    merged = merge_trees(base, request.files, donor, context.blob)
    if not merged.conflicts:
        hypothesis = "Merge: " + told["hypothesis"].removeprefix("Merge: ")
        return replace(request, merged=Draft(hypothesis, merged.edits))
    names = [name for name in sorted(base.keys() | donor.keys()) if base.get(name) != donor.get(name)]
    sides = (
        [_file(tree[name], context) if name in tree else None for tree in (base, donor)] for name in names
    )
    diff = "".join(
        line for name, (old, new) in zip(names, sides, strict=True) for line in _diff(name, old, new)
    )
    told = told | {"diff": clipped(diff, MAX_DIFF), "conflicts": merged.conflicts}
    return replace(request, details=request.details | {"second_parent": told})


def propose(plugin: Proposer, request: ProposeRequest, context: Context) -> Json:
    draft = request.merged or plugin.propose(request, context)
    if "budget" in context.limits_reached and not draft.edits:
        raise Fault(OVER_BUDGET, FaultKind.BUDGET)
    if not (draft.stopped or (draft.ruling and draft.ruling.decision is Decision.CRASH)):
        context.limits_reached.clear()  # it finished, though a command of its own may have met a limit
    elif not context.limits_reached:
        context.limits_reached.update(plugin.limit_keys)  # any of them may be the cause
    return candidate(draft, request, context)


def candidate(draft: Draft, request: ProposeRequest, context: Context) -> Json:
    """The result has `changes` if the candidate can be measured, and a `decision` if it cannot."""
    edits = {n: file for n, file in sorted(draft.edits.items()) if pinned(file) != request.files.get(n)}
    if any(is_protected(name, context.data["evolve"]) for name in edits):
        context.limits_reached.add(RESTORE_KEY)
    restored = [name for name in edits if will_restore(name, context)]
    edits = {name: file for name, file in edits.items() if not will_restore(name, context)}
    value: Json = {"hypothesis": _hypothesis(draft, restored)}
    value |= {"steering": context.steering} if context.steering else {}
    ruling = draft.ruling
    if draft.stopped and not edits:
        why = f"the proposer gave no proposal: it was stopped at {draft.stopped}"
        ruling = ruling or Ruling(Decision.CRASH, why)
    if len(edits) > MAX_PATCH_FILES or sum(len(f.data) for f in edits.values() if f) > MAX_PATCH_BYTES:
        limit = f"{MAX_PATCH_FILES:,} files or {MAX_PATCH_BYTES >> 20} MB"
        ruling = ruling or Ruling(Decision.INVALID, f"it changes more than {limit}")
    elif edits:
        before = {n: _file(request.files[n], context) if n in request.files else None for n in edits}
        patch = "".join(line for name in edits for line in _diff(name, before[name], edits[name]))
        context.attachments["patch"] = patch.encode(errors="replace")
        value["excerpt"] = clipped(context.attachments["patch"].decode(), MAX_DIFF)
        ruling = (
            ruling
            or _forbidden(edits, request.files, context.data["evolve"])
            or outside_blocks(before, edits, context.data["evolve"].get("blocks", ()))
            or _reject_seed_change(before, edits)
        )
    if ruling or not edits:
        ruling = ruling or Ruling(Decision.REJECT, "it changes nothing")
        return {**value, "decision": ruling.decision.value, "why": ruling.why}
    context.attachments |= {f"file:{name}": file.data for name, file in edits.items() if file}
    start: Manifest = context.parsed(context.data["evolve"]["tree"], json.loads)
    changes = {**request.changes, **{name: pinned(file) for name, file in edits.items()}}
    return {**value, "changes": {name: file for name, file in changes.items() if file != start.get(name)}}


def _hypothesis(draft: Draft, restored: Sequence[str]) -> str:
    """The user, and later proposers, are told if the patch is not all that the proposer meant it to be."""
    remarks = [f"stopped at {draft.stopped}"] if draft.stopped else []
    if restored:
        names = ", ".join(name if name.isprintable() else repr(name) for name in restored[:MAX_NAMED])
        more = f" and {len(restored) - MAX_NAMED:,} more" * (len(restored) > MAX_NAMED)
        remarks.append(f"protected files restored: {names:.500}{more}")
    if not remarks:
        return draft.hypothesis[:MAX_NOTES]
    remark = f"({'; '.join(remarks)})"
    return f"{draft.hypothesis[: MAX_NOTES - len(remark) - 1] or 'Unfinished work'} {remark}"


def _file(entry: Pinned, context: Context) -> File:
    return File(context.blob(entry["digest"]), entry["executable"])


def _forbidden(edits: Edits, files: Manifest, rules: Json) -> Ruling | None:
    """Why the edits are not allowed, if so."""
    if unwritable := [name for name in edits if not _writable(name)]:
        return Ruling(Decision.INVALID, f"it changes {unwritable[0]!r:.200}, which no patch may touch")
    closed = set(rules["closed"])
    taken = closed | {name for name in (*files, *edits) if edits.get(name, True) is not None}
    folders = {str(parent) for name in taken for parent in PurePosixPath(name).parents}
    for name in edits:
        if is_protected(name, rules):
            offer = f"; [evolve] {RESTORE_KEY} = true would undo such changes and measure the rest"
            problem = "is not editable" + offer * (RESTORE_KEY in rules)
        elif edits[name] and (name in folders or taken.intersection(map(str, PurePosixPath(name).parents))):
            problem = "would be both a file and a folder"
        else:
            continue
        return Ruling(Decision.INVALID, f"it changes {name!r:.200}, which {problem}")
    return None


def _writable(name: str) -> bool:
    if not name.isprintable() or len(name.encode()) > MAX_PATH_BYTES:
        return False
    reserved = ("", ".", "..", ".git")
    return all(p.casefold() not in reserved and len(p.encode()) <= MAX_NAME_BYTES for p in name.split("/"))


def _reject_seed_change(before: Edits, after: Edits) -> Ruling | None:
    """Reject an edit that only changes a seed: measuring again could not show that its gain is luck."""
    for name, new in after.items():
        old = before[name]
        if not (old and new) or old.data == new.data or _without_seed(old) != _without_seed(new):
            return None
    return Ruling(Decision.REJECT, "it changes only a random seed")


def _without_seed(file: File) -> bytes:
    return _SEED.sub(rb"\1", file.data)


def _mode(file: File) -> int:
    return 100755 if file.executable else 100644


def _diff(name: str, old: File | None, new: File | None) -> Iterator[str]:
    """A diff in git's format, so that a user can `git apply` even a patch that was rejected."""
    sides = [file.data if file else b"" for file in (old, new)]
    names = [f"{side}/{name}" if file else "/dev/null" for side, file in (("a", old), ("b", new))]
    yield f"diff --git a/{name} b/{name}\n"
    if new and not old:
        yield f"new file mode {_mode(new)}\n"
    elif old and not new:
        yield f"deleted file mode {_mode(old)}\n"
    elif old and new and old.executable != new.executable:
        yield f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
    if any(
        b"\0" in data or len(data) > MAX_DIFF_BYTES or data.count(b"\n") > MAX_DIFF_LINES for data in sides
    ):
        yield f"Files {names[0]} and {names[1]} differ\n"
        return
    a, b = (re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="replace")) for data in sides)
    for line in unified_diff(a, b, names[0], names[1]):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"
