"""Which files a proposer may change, and what becomes of its changes to the others."""

from trialfleet_core.digests import Json
from trialfleet_core.protocol.trees import matches
from trialfleet_workers.plugins.context import Context

RESTORE_KEY = "restore_protected"
IGNORES_ABOVE_KEY = "ignores_above"


def is_protected(name: str, rules: Json) -> bool:
    """`rules["closed"]` lists the files that only the evaluator sees."""
    return name in rules["closed"] or matches(name, rules["hidden"]) or not matches(name, rules["editable"])


def will_restore(name: str, context: Context) -> bool:
    rules = context.data["evolve"]
    return bool(rules.get(RESTORE_KEY)) and is_protected(name, rules)
