"""A run's results by case: a row for each evaluation and case, and each option's mean on each case."""

from collections import defaultdict
from collections.abc import Iterator

from trialfleet.results.history import History
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.space.options import fold

_FIXED = ("phase", "replicate", "round", "arm", "option", "candidate", "status", "case", "score", "notes")


def case_lines(history: History) -> Iterator[Json]:
    """The lines of `export --cases`."""
    for one in history.picks:
        if one.outcome and one.outcome.cases:
            line = one.to_json()
            shared = {key: line[key] for key in (*_FIXED[:-3], "params") if key in line}
            for name, case in one.outcome.cases.items():
                yield shared | {"case": name, "score": case.score, "notes": case.notes}


def case_table(history: History) -> tuple[list[str], list[Json]]:
    """Column names and rows. A parameter that is named like another column gets the prefix "params."."""
    lines = list(case_lines(history))
    names = dict.fromkeys(name for line in lines for name in line["params"])
    params = {name: f"params.{name}" if fold(name) in _FIXED else name for name in names}
    rows = [{params[name]: value for name, value in line.pop("params").items()} | line for line in lines]
    place = [name for name in _FIXED[:-4] if name != "candidate" or history.plan.evolve]
    return [*place, *params.values(), *_FIXED[-4:]], rows


def mean_scores(evaluations: list[Evaluation]) -> dict[str, dict[str, float]]:
    """By option id and case, over the successes. A measurement that picks share counts once."""
    scores = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for one in {one.key: one for one in evaluations}.values():
        if one.outcome and one.outcome.status == "ok":
            for name, score in one.outcome.case_scores.items():
                scores[one.option.id][name].append(score)
    return {option: {name: mean(own) for name, own in cases.items()} for option, cases in scores.items()}


def mean(values: list[float]) -> float:
    """Equal values keep their exact value, and so their ties, and the largest numbers do not overflow."""
    return values[0] if len(set(values)) == 1 else sum(value / len(values) for value in values)
