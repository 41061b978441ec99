"""The timeline: how many slots of each worker were busy, and with which phase."""

from itertools import cycle

import numpy as np

from trialfleet.report.data import FURTHER, ReportData, ReportSection
from trialfleet.report.panels import Panel, Picture
from trialfleet.report.scales import Numbers, Scale
from trialfleet.results.text import count, duration, time_unit

_COLOURS = ("#8fa6c4", *FURTHER[::2], *FURTHER[1::2])
_STEPS = 120
_WORKERS_DRAWN = 12
_LONG_PAUSE_SECONDS = 60


def section(run: ReportData) -> ReportSection | None:
    rows = [
        (attempt.host, attempt.phase, attempt.started_at, attempt.ended_at)
        for attempt in run.history.attempts
        if attempt.host and attempt.started_at and attempt.ended_at and attempt.ended_at > attempt.started_at
    ]
    if not rows:
        return None
    hosts, phases = _grouped_hosts([row[0] for row in rows]), np.array([row[1] for row in rows])
    spans, skipped = without_pauses(np.array([row[2:] for row in rows]))
    names = sorted(set(phases.tolist()), key=lambda phase: (phase != "evaluate", phase))
    colours = dict(zip(names, cycle(_COLOURS)))
    edges = np.linspace(0, spans.max(), _STEPS + 1)
    pictures = []
    for host in sorted(set(hosts)):
        own = np.array([one == host for one in hosts])
        layers = [(colours[phase], busy(spans[own & (phases == phase)], edges)) for phase in names]
        note = f"{count(int(own.sum()), 'attempt')}, {duration(float(np.diff(spans[own]).sum()))} of work"
        pictures.append(_picture(host, note, edges, layers))
    return ReportSection(
        "timeline", "Workers", {"pictures": pictures, "colours": colours, "skipped": skipped}
    )


def _grouped_hosts(hosts: list[str]) -> list[str]:
    """Workers beyond the first few to start share one name."""
    names = list(dict.fromkeys(hosts))
    own = set(names if len(names) <= _WORKERS_DRAWN else names[: _WORKERS_DRAWN - 1])
    rest = f"the other {len(names) - len(own):,} workers"
    return [host if host in own else rest for host in hosts]


def without_pauses(spans: Numbers) -> tuple[Numbers, float]:
    """Starts and ends from time 0 with long idle periods removed, and the seconds that were removed."""
    order = np.argsort(spans[:, 0])
    gaps = np.append(0, spans[order, 0][1:] - np.maximum.accumulate(spans[order, 1])[:-1])
    cut = np.empty(len(spans))
    cut[order] = np.cumsum(np.where(gaps > _LONG_PAUSE_SECONDS, gaps, 0))
    return spans - spans.min() - cut[:, None], float(cut.max())


def busy(spans: Numbers, edges: Numbers) -> Numbers:
    """The mean number of spans that are open between each edge and the next."""

    def elapsed(moments: Numbers) -> Numbers:
        ordered = np.sort(moments)
        before = np.searchsorted(ordered, edges)
        return np.asarray(before * edges - np.append(0, np.cumsum(ordered))[before])

    return np.diff(elapsed(spans[:, 0]) - elapsed(spans[:, 1])) / np.diff(edges)


def _picture(host: str, note: str, edges: Numbers, layers: list[tuple[str, Numbers]]) -> Picture:
    unit, length = time_unit(edges[-1])
    tops = np.cumsum([np.zeros(_STEPS), *(heights for _, heights in layers)], axis=0).repeat(2, axis=1)
    x = edges.repeat(2)[1:-1] / length
    panel = Panel(Scale(0, x[-1]), Scale(0, max(1, np.ceil(tops.max() - 1e-6)), whole=True), "strip")
    for (colour, _), low, high in zip(layers, tops, tops[1:], strict=False):
        panel.band(x, low, high, colour, 0.85)
    return panel.picture("Embedded workers" if host == "embedded" else host, unit, "busy slots", note)
