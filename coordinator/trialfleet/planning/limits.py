"""Keeps timeouts and caps out of the keys of an evolve run's tasks, so that raising one repeats no task.

The evaluator's limits are left out too: measured again, its outcomes would give the proposer another history.
"""

from copy import deepcopy

from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.protocol.plan import Binding
from trialfleet_workers.gateway.settings import Caps
from trialfleet_workers.plugins.interfaces import Plugin
from trialfleet_workers.proposers.protection import RESTORE_KEY


def with_limits_apart(binding: Binding, plugin: Plugin, role: str) -> Binding:
    settings, traits = dict(binding.settings), deepcopy(binding.traits.to_json())
    limits: Json = {key: settings.pop(key, None) for key in plugin.limit_keys}
    data = traits.get("data", {})
    if gateway := data.get("gateway", {}).get("settings"):
        limits |= {key: gateway.pop(key, None) for key in Caps.model_fields}
        for model in gateway.get("models", {}).values():
            model.pop("timeout", None)
            if role == "proposer":  # its default follows the caps
                model.pop("max_output_tokens", None)
    if scorer := data.get("scorer", {}).get("settings"):
        limits |= {key: [limits[key], scorer.pop(key, None)] for key in plugin.limit_keys}
    if "evolve" in data:
        limits[RESTORE_KEY] = data["evolve"].pop(RESTORE_KEY)
    return binding.model_copy(update={"identity": digest(encode([settings, traits])), "limits": limits})
