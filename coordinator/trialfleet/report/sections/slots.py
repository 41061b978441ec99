"""The timeline of slots: each of the latest attempts as a bar, in a lane of the worker that ran it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trialfleet.ledger.records import Attempt, AttemptState
from trialfleet.report.data import BROWN, GREY, STATUS_COLOURS, ReportData, ReportSection
from trialfleet.report.evaluations import IN_PROGRESS
from trialfleet.report.panels import Link, Panel
from trialfleet.report.scales import Numbers, Scale
from trialfleet.report.sections.timeline import without_pauses
from trialfleet.results.text import count, duration, time_unit

_ATTEMPTS_DRAWN = 400
_LANES_NAMED = 12
_PICKING, _NO_RESULT = "choosing what to measure", "no result"
_COLOURS = STATUS_COLOURS | {_NO_RESULT: BROWN, _PICKING: GREY}


@dataclass(frozen=True)
class Bar:
    lanes: tuple[bool, str, bool]
    """Its group of lanes: whether its worker is unknown, its worker, and whether it picks."""
    span: tuple[float, float]
    kind: str
    link: Link


def section(run: ReportData) -> ReportSection | None:
    attempts = run.history.attempts
    shown = [
        one
        for one in attempts[-_ATTEMPTS_DRAWN:]
        if one.host or (run.live and one.state is AttemptState.OPEN)
    ]
    if not shown:
        return None
    hosts = {one.host for one in shown if one.host}
    bars = [_bar(run, attempt, "embedded" if hosts == {"embedded"} else "") for attempt in shown]
    spans, skipped = without_pauses(np.array([bar.span for bar in bars]))
    lanes, names = _in_lanes(bars, spans)
    unit, length = time_unit(spans.max())
    spans = spans / length
    spans[:, 1] = np.maximum(spans[:, 1], spans[:, 0] + spans.max() / 700)  # so that every bar can be seen
    y = Scale(-max(lanes.max(), 3) - 0.6, 0.6)
    panel, kinds = Panel(Scale(0, spans.max() or 1), y, "banner"), np.array([bar.kind for bar in bars])
    colours = {kind: colour for kind, colour in _COLOURS.items() if kind in kinds}
    for kind, colour in colours.items():
        own = np.flatnonzero(kinds == kind)
        panel.bars(spans[own], -lanes[own], 0.76, colour, [bars[place].link for place in own])
    note = count(len(bars), "attempt") + f", the latest of {len(attempts):,}" * (
        len(attempts) > _ATTEMPTS_DRAWN
    )
    ticks = [(float(y.place(-lane)), name) for lane, name in names[:: -(-len(names) // _LANES_NAMED)]]
    picture = replace(panel.picture("Attempts", unit, "", note), y_ticks=ticks)
    return ReportSection("slots", "Slots", {"picture": picture, "colours": colours, "skipped": skipped})


def _bar(run: ReportData, attempt: Attempt, likely_host: str) -> Bar:
    """An open attempt has no host yet, and is drawn on `likely_host`."""
    is_open, row = attempt.host is None, run.table.row_of_key.get(attempt.tasks[0])
    start = attempt.sent_at if is_open else attempt.started_at or 0
    end = max(time.time() if is_open else attempt.ended_at or 0, start)
    picks = not attempt.queue.startswith("evaluate") or attempt.phase == "prepare"
    if is_open or attempt.task_errors:
        kind = IN_PROGRESS if is_open else _NO_RESULT
    elif row is None:
        kind = _PICKING if picks else "ok"
    else:
        kind = "failed" if run.table.failed[row] else "pruned" if run.table.pruned[row] else "ok"
    host = attempt.host or likely_host
    took = duration(end - start) + f" for {len(attempt.tasks):,} tasks" * (len(attempt.tasks) > 1)
    link = Link("", None, attempt.phase, 0) if row is None else run.links([row])[0]
    label = f"{link.label}\n{took} on {attempt.host}" if attempt.host else f"{link.label}\nsent {took} ago"
    return Bar((not host, host, picks), (start, end), kind, replace(link, label=label))


def _in_lanes(bars: Sequence[Bar], spans: Numbers) -> tuple[Numbers, list[tuple[int, str]]]:
    """Each bar's lane, and the first lane and the name of each group. Workers do not report their slots."""
    lanes, names, first = np.zeros(len(bars)), [], 0
    for group in sorted({bar.lanes for bar in bars}):
        free_at: list[float] = []
        for place in sorted(
            (n for n, bar in enumerate(bars) if bar.lanes == group), key=lambda n: spans[n, 0]
        ):
            lane = next((n for n, at in enumerate(free_at) if at <= spans[place, 0]), len(free_at))
            free_at[lane : lane + 1] = [spans[place, 1]]
            lanes[place] = first + lane
        _, host, picks = group
        name = ("picking" if picks else "evaluating") if host == "embedded" else host or "unreported"
        names.append((first, name if len(name) <= 14 else f"{name[:13]}…"))
        first += len(free_at)
    return lanes, names
