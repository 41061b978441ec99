"""What a run cost, as fields of its summary and as sentences."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from trialfleet.ledger.records import Attempt
from trialfleet.results.text import count
from trialfleet_core.digests import Json
from trialfleet_core.protocol.usage import Usage


def accounts(attempts: Sequence[Attempt]) -> Json:
    """What the run itself spent, in all and for each arm, and which models answered."""
    by_arm: dict[str | None, Usage] = defaultdict(Usage)
    by_phase: dict[str, Usage] = defaultdict(Usage)
    invalid: Counter[str | None] = Counter()
    models: dict[str, dict[str, Any]] = defaultdict(dict)
    for attempt in attempts:
        by_arm[attempt.arm] += attempt.cost
        by_phase[attempt.phase] += attempt.cost
        invalid[attempt.arm] += sum(task_error.kind == "invalid" for task_error in attempt.task_errors)
        for asked, served in attempt.models.items():
            models[asked] |= dict.fromkeys(served)
    phases = sorted(phase for phase, usage in by_phase.items() if usage != Usage())
    arms = sorted(arm for arm in by_arm if arm and (by_arm[arm].model_calls or invalid[arm]))
    return {
        "spent": _fields(sum(by_arm.values(), Usage())),
        "spent_by_phase": {phase: _fields(by_phase[phase]) for phase in phases},
        "spent_by_arm": {arm: {**_fields(by_arm[arm]), "invalid_replies": invalid[arm]} for arm in arms},
        "models": {asked: list(served) for asked, served in models.items()},
        "model_changed": any(len(served) > 1 for served in models.values()),
    }


def _fields(usage: Usage) -> Json:
    return {**vars(usage), "usd": f"{usage.usd.normalize():f}", "tokens": usage.tokens}


def _describe(spent: Json) -> str:
    money = f", ${spent['usd']}" if float(spent["usd"]) else ""
    return f"{count(spent['model_calls'], 'model call')}, {count(spent['tokens'], 'token')}{money}"


def cost_sentences(summary: Json) -> list[str]:
    spent, sentences = summary["spent"], []
    if spent["model_calls"]:
        sentences.append(f"Spent {_describe(spent)}.")
        phases = summary["spent_by_phase"]
        if len(paid := [phase for phase in phases if phases[phase]["model_calls"]]) > 1:
            sentences.append(
                f"By phase: {'; '.join(f'{phase} {_describe(phases[phase])}' for phase in paid)}."
            )
    if reused := summary["reused"]:
        sentences.append(
            f"Reused {count(sum(reused.values()), 'recorded result')} from {', '.join(sorted(reused))}."
        )
    for asked, served in summary["models"].items():
        if len(served) > 1:
            sentences.append(
                f"Warning: the model served for {asked} changed during the run: {', '.join(served)}."
            )
    return sentences
