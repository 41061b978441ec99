"""Forecast against outcome, for the options that each arm picked."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trialfleet.report.data import GREY, ReportData, ReportSection
from trialfleet.report.panels import Panel, Picture, shape_for
from trialfleet.report.scales import Numbers, Scale, evenly_spaced
from trialfleet.results.text import count
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.study.spec import guiding

_PICKS_DRAWN = 250


@dataclass(frozen=True)
class Calibration:
    """An arm's successful picks: `quantiles[pick, metric]` is the forecast of `outcomes[pick, metric]`."""

    quantiles: Numbers
    outcomes: Numbers

    @property
    def coverage(self) -> list[float]:
        """For each metric, the share from p10 to p90, allowing for the forecasts' single precision."""
        low, high = self.quantiles[..., 0], self.quantiles[..., 2]
        slack = high * 1e-6 - low * 1e-6
        with np.errstate(over="ignore"):
            inside = (low - slack <= self.outcomes) & (self.outcomes <= high + slack)
        return [float(share) for share in inside.mean(axis=0)]

    @property
    def flat(self) -> bool:
        """Whether every pick had the same forecast of the first metric."""
        return len(self.outcomes) > 1 and bool((self.quantiles[:, 0] == self.quantiles[0, 0]).all())


def section(run: ReportData) -> ReportSection | None:
    if not (found := records(run)):
        return None
    drawn = {arm: record for arm, record in found.items() if not record.flat}
    values = [
        side for record in drawn.values() for side in (record.outcomes[:, 0], record.quantiles[:, 0, 1])
    ]
    scale = Scale.around(np.concatenate([[], *values]))
    content = {
        "records": found,
        "pictures": [
            _picture(run, arm, record, scale, shape_for(len(drawn))) for arm, record in drawn.items()
        ],
        "flat": [arm for arm in found if arm not in drawn],
    }
    return ReportSection("calibration", "Forecast against outcome", content)


def records(run: ReportData) -> dict[str, Calibration]:
    names = [metric.name for metric in guiding(run.plan.metrics)]
    picked: dict[tuple[int | None, int | None, str | None], dict[int, Outcome]] = defaultdict(dict)
    for one in run.history.picks:
        if one.phase == "evaluate" and one.arm and one.outcome and _has_all(one.outcome, names):
            picked[one.replicate, one.round, one.arm][int(one.option.id, 16)] = one.outcome
    quantiles, outcomes = defaultdict(list), defaultdict[str | None, list[list[float]]](list)
    for made in run.history.forecasts():
        position = made.position
        if own := picked.get((position.replicate, position.round, position.arm)):
            rows = [row for row, id in enumerate(made.ids.tolist()) if id in own]
            quantiles[position.arm].append(made.forecast.quantiles[rows])
            measured = [own.pop(id) for id in made.ids[rows].tolist()]
            outcomes[position.arm] += ([one.metrics[name] for name in names] for one in measured)
    return {
        arm: Calibration(np.concatenate(quantiles[arm]), np.array(outcomes[arm]))
        for arm in run.colours
        if outcomes[arm]
    }


def _has_all(outcome: Outcome, names: list[str]) -> bool:
    """A row of a lab sheet can succeed and leave a metric blank."""
    return all(map(outcome.metrics.__contains__, names))


def _picture(run: ReportData, arm: str, record: Calibration, scale: Scale, shape: str) -> Picture:
    total, name, colour = len(record.outcomes), run.primary.name, run.colours[arm]
    shown = evenly_spaced(total, _PICKS_DRAWN)
    (low, middle, high), outcomes = record.quantiles[shown, 0].T, record.outcomes[shown, 0]
    panel = Panel(scale, scale, shape)
    panel.segments((low, high), (outcomes, outcomes), colour, 1 if len(shown) < 100 else 0.6)
    panel.line(scale.ends, scale.ends, GREY, 1.25, stroke="--")
    panel.dots(middle, outcomes, colour, 4.5, 0.7)
    note = (
        f"{len(shown):,} of {total:,} picks drawn" if total > len(shown) else count(total, "successful pick")
    )
    return panel.picture(arm, f"forecast {name}", f"measured {name}", note)
