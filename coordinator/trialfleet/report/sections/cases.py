"""The leaderboard by case: how the best options score on each case, and which option is best on it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from trialfleet.report.data import ReportData, ReportSection
from trialfleet.results.cases import mean, mean_scores

SHADES = 5
_OPTIONS_SHOWN = 12
_CASES_IN_REPORT, _CASES_LIVE = 300, 1000


@dataclass(frozen=True)
class Contender:
    row: int
    """Its row in the table of evaluations."""
    is_best: bool
    mean: float
    cases: int
    wins: int
    sole_wins: int


@dataclass(frozen=True)
class Cell:
    score: float
    shade: int
    leads: bool
    notes: str | None


@dataclass(frozen=True)
class CaseRow:
    name: str
    cells: list[Cell | None]
    top: float
    leaders: int
    leader: int
    """The row of the highest ranked option that has the `top` score."""


def has_cases(run: ReportData) -> bool:
    return any(one.outcome and one.outcome.cases for one in run.history.picks)


def section(run: ReportData) -> ReportSection | None:
    if not has_cases(run):
        return None
    options, rows = run.options, run.table.rows
    scores = mean_scores([rows[row] for row in np.flatnonzero(run.table.searched).tolist()])
    if not scores:
        return None
    ranks, winner = np.nan_to_num(options.ranks), (run.summary["best"] or {}).get("option")
    ranked = sorted(scores, key=lambda option: (-ranks[options.index[option]], option != winner))
    row_of = {option: int(options.rows[options.index[option]]) for option in ranked}
    lowest, top, leaders = _extremes(scores, ranked)
    wins = Counter(option for own in leaders.values() for option in own)
    sole = Counter(own[0] for own in leaders.values() if len(own) == 1)
    # An option that alone solves some case is worth seeing, however low it ranks.
    specialists = [option for option, _ in sole.most_common(_OPTIONS_SHOWN // 3)]
    chosen = list(dict.fromkeys([*{winner} & scores.keys(), *specialists, *ranked]))[:_OPTIONS_SHOWN]
    shown = [option for option in ranked if option in chosen]
    low, high = min(lowest.values()), max(top.values())

    def cell(option: str, name: str) -> Cell | None:
        if (score := scores[option].get(name)) is None:
            return None
        share = (score / 2 - low / 2) / (high / 2 - low / 2 or 1)
        outcome = rows[row_of[option]].outcome
        notes = outcome.cases[name].notes if outcome and name in outcome.cases else None
        return Cell(score, round(share * (SHADES - 1)), score == top[name] > lowest[name], notes)

    names = sorted(top, key=lambda name: (lowest[name] - top[name], top[name], name))
    content = {
        "contenders": [
            Contender(row_of[one], one == winner, mean([*own.values()]), len(own), wins[one], sole[one])
            for one, own in ((one, scores[one]) for one in shown)
        ],
        "cases": [
            CaseRow(n, [cell(one, n) for one in shown], top[n], len(leaders[n]), row_of[leaders[n][0]])
            for n in names[: _CASES_LIVE if run.live else _CASES_IN_REPORT]
        ],
        "case_count": len(names),
        "option_count": len(ranked),
        "alike": sum(top[name] == lowest[name] for name in names) if len(ranked) > 1 else 0,
        "ceiling": mean([*top.values()]),
    }
    return ReportSection("cases", "Leaderboard by case", content)


def _extremes(
    scores: dict[str, dict[str, float]], ranked: list[str]
) -> tuple[dict[str, float], dict[str, float], dict[str, list[str]]]:
    """For each case: the lowest score, the highest, and the options that have the highest, in order."""
    lowest, top, leaders = dict[str, float](), dict[str, float](), dict[str, list[str]]()
    for option in ranked:
        for name, score in scores[option].items():
            lowest[name] = min(score, lowest.get(name, score))
            if name not in top or score > top[name]:
                top[name], leaders[name] = score, []
            if score == top[name]:
                leaders[name].append(option)
    return lowest, top, leaders
