"""What changed between two plans, in the study's own terms."""

import json
from collections.abc import Callable, Iterator

from trialfleet_core.protocol.plan import Binding, Plan

_MOST = 6


def differences(old: Plan, new: Plan, read: Callable[[str], bytes]) -> str:
    """The changes as a phrase, which is empty if there are none."""
    found = list(dict.fromkeys(_plan_changes(old, new, read)))
    found += ["the version of the protocol"] if not found and old.protocol != new.protocol else []
    more = f", and {len(found) - _MOST} more" if len(found) > _MOST else ""
    return ", ".join(found[:_MOST]) + more


def _plan_changes(old: Plan, new: Plan, read: Callable[[str], bytes]) -> Iterator[str]:
    yield from _changed("", {"seed": old.seed}, {"seed": new.seed})
    if old.design.kind != new.design.kind:
        yield f"design.kind ({old.design.kind} to {new.design.kind})"
    else:
        yield from _changed("design.", old.design.model_dump(), new.design.model_dump())
    yield from _changed("evaluator.", {"version": old.evaluator_version}, {"version": new.evaluator_version})
    yield from _changed("prune.", *(plan.prune.model_dump() if plan.prune else {} for plan in (old, new)))
    arms = [[(arm.name, arm.evidence) for arm in plan.arms] for plan in (old, new)]
    if arms[0] != arms[1] and old.design.control_budget == new.design.control_budget:
        yield "the arms"
    for field, words in {
        "space": "options",
        "same_in_batch": "parameters that a batch shares",
        "metrics": "metrics",
        "baseline": "baseline",
        "earlier_results": "[memory] results",
    }.items():
        if getattr(old, field) != getattr(new, field):
            yield f"the {words}"
    forecasters = {arm.name: arm.forecaster for arm in old.arms}
    for arm in new.arms:
        yield from plugin_changes(
            "forecaster", forecasters.get(arm.name, arm.forecaster), arm.forecaster, read
        )
    if old.evolve and new.evolve:
        yield from _changed("evolve.", {"commit": old.evolve.commit[:8]}, {"commit": new.evolve.commit[:8]})
        keys = {"parents", "features", "cells"}
        yield from _changed(
            "evolve.", old.evolve.model_dump(include=keys), new.evolve.model_dump(include=keys)
        )
        yield from plugin_changes("proposer", old.evolve.proposer, new.evolve.proposer, read)
    yield from plugin_changes("allocator", old.allocator, new.allocator, read)
    yield from plugin_changes("evaluator", old.evaluator, new.evaluator, read)


def plugin_changes(role: str, old: Binding, new: Binding, read: Callable[[str], bytes]) -> Iterator[str]:
    if old.kind != new.kind:
        yield f"{role}.kind ({old.kind} to {new.kind})"
    elif old != new:
        before, after = ({"version": plugin.version, **plugin.settings} for plugin in (old, new))
        ours, theirs = (_files(plugin, read) for plugin in (old, new))
        files = [f"the file {name}" for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
        scorers = (plugin.traits.data.get("scorer", {}).get("settings", {}) for plugin in (old, new))
        keys = [*_changed(f"{role}.", before, after), *_changed("scorer.", *scorers)]
        limits = _changed(f"the {role}'s ", old.limits, new.limits) if old.identity == new.identity else ()
        yield from [*keys, *files] or [*limits] or [f"what the {role} reads"]


def _files(plugin: Binding, read: Callable[[str], bytes]) -> dict[str, object]:
    files: dict[str, object] = {}
    for data in (plugin.traits.data.get("scorer", {}), plugin.traits.data):
        files |= json.loads(read(data["files"])) if data.get("files") in plugin.needs else {}
    return files | plugin.sealed


def _changed(prefix: str, old: dict[str, object], new: dict[str, object]) -> Iterator[str]:
    for key in sorted(old | new):
        if old.get(key) != new.get(key):
            sides = ["not set" if side.get(key) is None else side[key] for side in (old, new)]
            values = " to ".join(map(str, sides))
            is_short = len(values) <= 40 and not any(isinstance(side, list | tuple | dict) for side in sides)
            yield f"{prefix}{key} ({values})" if is_short else f"{prefix}{key}"
