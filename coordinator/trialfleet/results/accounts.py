"""What a run cost, as fields of its summary and as sentences.

The budget counts three amounts, which are shown apart. *Spent* is what workers and servers reported.
*Reserved* is the worst case of the attempts that are still open. *Unaccounted* is the worst case of the
attempts that were lost, and of the calls whose usage the server did not report.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from trialfleet.ledger.records import Attempt, AttemptState
from trialfleet.results.text import count
from trialfleet_core.digests import Json
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.protocol.usage import Usage

_KINDS = ("spent", "reserved", "unaccounted")
_AMOUNTS = ("usd", "input_tokens", "output_tokens", "model_calls", "evaluations", "tokens")
_PARTS = {"cached_tokens": "cached", "reasoning_tokens": "reasoning"}
"""Parts of `tokens`, which appear only if a server reported some."""


def accounts(
    attempts: Sequence[Attempt],
    results: Iterable[Result],
    counted: Mapping[int | None, int] = MappingProxyType({}),
) -> Json:
    """The three amounts in total, by phase and by arm; the evaluations reused; the models that answered.

    `counted` stands for further results: how many each attempt gave.
    """
    invalid: Counter[str | None] = Counter()
    models: dict[str, dict[str, Any]] = defaultdict(dict)
    for attempt in attempts:
        invalid[attempt.arm] += sum(task_error.kind == "invalid" for task_error in attempt.task_errors)
        for asked, served in attempt.models.items():
            models[asked] |= dict.fromkeys(served)
    evaluating = {one.number: one.queue.startswith("evaluate") and one.phase != "prepare" for one in attempts}
    reused = Counter(
        result.source is not None
        for result in results
        if (evaluating[result.attempt] if result.attempt in evaluating else _is_evaluation(result))
    )
    reused[False] += sum(counted.get(number, 0) for number in evaluating if evaluating[number])
    summary = _costs(attempts, invalid)
    for arm, fields in summary["spent_by_arm"].items():
        fields["invalid_replies"] = invalid[arm]
    return summary | {
        "evaluations_reused": reused[True],
        "evaluations_paid": reused[False],
        "models": {asked: list(served) for asked, served in models.items()},
        "model_changed": any(len(served) > 1 for served in models.values()),
    }


def _costs(attempts: Sequence[Attempt], invalid: Counter[str | None]) -> Json:
    """The three amounts list the same phases and arms, so that a reader can add them up."""
    totals: dict[tuple[str, str, str | None], Usage] = defaultdict(Usage)
    # A long run has very many attempts that used the same, and adding each one would be slow.
    alike = Counter((one.phase, one.arm, one.state, one.reserved, one.spent) for one in attempts)
    for (phase, arm, state, reserved, spent), times in alike.items():
        for kind, usage in _split(state, reserved, spent):
            totals[kind, phase, arm] += usage * times
    phases = sorted({phase for (_, phase, _), usage in totals.items() if usage != Usage()})
    arms = sorted(
        {arm for (_, _, arm), usage in totals.items() if arm and (usage.model_calls or invalid[arm])}
    )
    fields: Json = {}
    for kind in _KINDS:
        rows = [(phase, arm, usage) for (of, phase, arm), usage in totals.items() if of == kind]
        fields[kind] = _total(usage for _, _, usage in rows)
        fields[f"{kind}_by_phase"] = {
            one: _total(u for phase, _, u in rows if phase == one) for one in phases
        }
        fields[f"{kind}_by_arm"] = {one: _total(u for _, arm, u in rows if arm == one) for one in arms}
    return fields


def _split(state: AttemptState, reserved: Usage, spent: Usage | None) -> Iterator[tuple[str, Usage]]:
    """The parts add up to what an attempt counts against the budget."""
    if spent is None:
        yield "reserved" if state is AttemptState.OPEN else "unaccounted", reserved
    elif spent.estimated.tokens:
        yield "spent", spent.measured
        yield "unaccounted", spent.estimated
    else:
        yield "spent", spent


def _total(amounts: Iterable[Usage]) -> Json:
    usage = sum(amounts, Usage())
    names = (*_AMOUNTS, *(name for name in _PARTS if getattr(usage, name)))
    return {name: getattr(usage, name) for name in names} | {"usd": f"{usage.usd.normalize():f}"}


def _is_evaluation(result: Result) -> bool:
    try:
        return {"status", "metrics"} <= result.value.keys()
    except (AttributeError, ValueError):  # the result was edited, which `verify` reports
        return False


def cost_sentences(summary: Json) -> list[str]:
    sentences = []
    if summary["spent"]["model_calls"]:
        sentences.append(f"Spent {_describe(summary['spent'])}.")
        sentences += _breakdown("By phase", summary["spent_by_phase"])
    for kind, opening in (
        ("reserved", "Reserved for attempts in progress"),
        ("unaccounted", "Unaccounted for, because a worker was lost or a call's usage never came back"),
    ):
        if summary[kind]["tokens"] or summary[kind]["model_calls"]:
            sentences.append(f"{opening}: at most {_describe(summary[kind])}. The budget counts this too.")
            for part in ("phase", "arm"):
                sentences += _breakdown(f"{kind.capitalize()} by {part}", summary[f"{kind}_by_{part}"])
    if unmetered := summary.get("unmetered"):
        costs = " and ".join(f"{amount} {name}" for name, amount in unmetered["reported_cost"].items())
        sentences.append(
            f"Unmetered: the agent made {count(unmetered['proposals'], 'proposal')} with its own key, which "
            f"no cap or budget limits. It reported {f'a cost of {costs}, unchecked' if costs else 'no cost'}."
        )
    sentences += _reuse(summary)
    for asked, served in summary["models"].items():
        if len(served) > 1:
            sentences.append(
                f"Warning: the model served for {asked} changed during the run: {', '.join(served)}."
            )
    return sentences


def _describe(amount: Json) -> str:
    parts = [count(amount["model_calls"], "model call")] if amount["model_calls"] else []
    of_which = ", ".join(f"{amount[name]:,} {word}" for name, word in _PARTS.items() if name in amount)
    parts += (
        [count(amount["tokens"], "token") + f" ({of_which})" * bool(of_which)] if amount["tokens"] else []
    )
    return ", ".join(parts + ([f"${amount['usd']}"] if float(amount["usd"]) else []))


def call_cost(record: Json) -> str:
    """The tokens, price and latency of one recorded model call."""
    usage, parts = Usage.from_json(record.get("usage") or {}), []
    if usage.tokens:
        read = f"{count(usage.input_tokens, 'token')} in"
        read = f"at most {read}" if record.get("estimated") else read
        parts.append(read + f" ({usage.cached_tokens:,} cached)" * bool(usage.cached_tokens))
        reasoning = f" ({usage.reasoning_tokens:,} reasoning)" * bool(usage.reasoning_tokens)
        parts.append(f"{usage.output_tokens:,} out{reasoning}")
    parts += [f"${usage.usd:f}"] if usage.usd else []
    parts += [f"{record['seconds']:.2f} s"] if "seconds" in record else []
    return ", ".join(parts + ["paid for by an earlier attempt"] * bool(record.get("reused")))


def _breakdown(title: str, amounts: Json) -> list[str]:
    """A sentence that divides a total, unless all of it is in one part."""
    parts = [f"{name} {text}" for name, amount in amounts.items() if (text := _describe(amount))]
    return [f"{title}: {'; '.join(parts)}."] if len(parts) > 1 else []


def _reuse(summary: Json) -> list[str]:
    if not (sources := ", ".join(sorted(summary["reused"]))):
        return []
    reused, paid = summary["evaluations_reused"], summary["evaluations_paid"]
    if reused:
        return [f"Reused {count(reused, 'evaluation')} from {sources}, and paid for {paid:,}."]
    return [
        f"Paid for {count(paid, 'evaluation')}. Only other results, such as forecasts, came from {sources}."
    ]
