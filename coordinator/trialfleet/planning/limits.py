"""Keeps timeouts and caps out of the keys of an evolve run's tasks, so that raising one repeats no task.

The evaluator's limits are left out too: measured again, its outcomes would give the proposer another history.
"""

from copy import deepcopy

from trialfleet.results.history import History
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.plan import Binding, Plan
from trialfleet_workers.gateway.settings import Caps
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.proposers.protection import RESTORE_KEY


def with_limits_apart(binding: Binding, plugin: Plugin, role: str) -> Binding:
    settings, traits = dict(binding.settings), deepcopy(binding.traits.to_json())
    limits: Json = {key: settings.pop(key, None) for key in plugin.limit_keys}
    data = traits.get("data", {})
    limits |= pop_caps(data, role)
    if scorer := data.get("scorer", {}).get("settings"):
        limits |= {key: [limits[key], scorer.pop(key, None)] for key in plugin.limit_keys}
    if "evolve" in data:
        limits[RESTORE_KEY] = data["evolve"].pop(RESTORE_KEY)
    return binding.model_copy(update={"identity": digest(encode([settings, traits])), "limits": limits})


def pop_caps(data: Json, role: str) -> Json:
    """Remove the gateway's limits from a plug-in's `Traits.data`, and return its caps."""
    if not (gateway := data.get("gateway", {}).get("settings")):
        return {}
    for model in gateway.get("models", {}).values():
        model.pop("timeout", None)
        if role == "proposer":  # its default follows the caps
            model.pop("max_output_tokens", None)
    return {key: gateway.pop(key, None) for key in Caps.model_fields}


def proposals_to_repeat(earlier: History, plan: Plan) -> int:
    """How many of an earlier run's proposals were cut short by a limit that this plan changes."""
    tasks = (task for _, task in earlier.tasks("propose")) if plan.evolve else ()
    return sum(not task.job.with_limits_of(plan).accepts(earlier.results[task.key]) for task in tasks)
