"""Opening a report in Chromium with no network, and making up runs too large or too odd to run in a test."""

import json
import random
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from playwright.sync_api import sync_playwright

from trialfleet.ledger.records import Attempt, AttemptState, State
from trialfleet.results.history import ArmForecast, History
from trialfleet_core.designs.evolve.candidates import Candidate
from trialfleet_core.designs.evolve.decisions import Decision
from trialfleet_core.designs.interface import Searched
from trialfleet_core.protocol.evaluations import Evaluation
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_core.protocol.tasks import Position
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Option

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SPILLING = """() => [...document.querySelectorAll('body *:not(svg *), svg text')]
    .filter(one => !one.parentElement.closest('.scroll'))
    .map(one => [one, one.getBoundingClientRect()])
    .filter(([, box]) => box.width && (box.left < -1 || box.right > innerWidth + 1))
    .map(([one]) => one.outerHTML.slice(0, 200))"""


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "the report's tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


def opened(page, path):
    """Show a report, and insist that it asks for nothing, logs nothing, and fits wide and narrow screens."""
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    for width in (340, 780, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(SPILLING) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (requests, complaints) == ([path.as_uri()], [])
    return page


def sections(page):
    return page.locator("section").evaluate_all("all => all.map(one => one.id)")


def cells(page, table):
    rows = page.locator(f"{table} tbody tr").evaluate_all(
        "all => all.map(row => [...row.cells].map(c => c.textContent))"
    )
    return {row[0]: [cell for cell in row[1:] if cell] for row in rows}


class MadeUp(History):
    """A real run's plan and receipts with other picks, and a forecast and an attempt to go with each."""

    def __init__(self, real, picks, **plan):
        super().__init__(real.source, replace(real.row, state=State.FINISHED))
        self.plan, self.picks = real.plan.model_copy(update=plan), picks
        self.findings = self.design.conclude(picks, Searched(picks))
        self.attempts = [
            Attempt(
                n,
                "evaluate",
                one.arm,
                "evaluate",
                [one.key],
                1,
                0,
                0,
                Usage(),
                AttemptState.REPORTED,
                None,
                f"w{n % 40}",
                n + 1,
                n + 9,
            )
            for n, one in enumerate(picks)
        ]

    def forecasts(self):
        """Each says 1, 2, 3 of every metric, moved a little by its row."""
        batches = {}
        for one in self.picks:
            batches.setdefault((one.replicate, one.round, one.arm), []).append(int(one.option.id, 16))
        for place, ids in batches.items():
            options = np.array(ids, np.uint64)
            quantiles = np.tile([1.0, 2.0, 3.0], (len(ids), len(self.plan.metrics), 1))
            quantiles[:, :, 1] += np.linspace(0, 0.5, len(ids))[:, None]
            yield ArmForecast(Position("allocate", *place), options, Forecast(np.ones(len(ids)), quantiles))


def pick(replicate, round, arm, params, outcome):
    """`outcome` may be a score, for short."""
    if isinstance(outcome, int | float):
        outcome = Outcome("ok", {"score": float(outcome)})
    key = json.dumps([replicate, round, arm, params])
    return Evaluation("evaluate", replicate, round, arm, Option.of(params), key, outcome)


def candidate(round, params, score, decision):
    """An evolve run's proposal, which is not measured if `score` is `None`."""
    one = pick(0, round, "memory", params, score)
    place = (one.phase, one.replicate, one.round, one.arm, one.option, one.key, one.outcome)
    return Candidate(
        *place, name=one.key, parent=None, hypothesis="", patch=None, decision=Decision(decision)
    )


def many_picks(arms, metrics, replicates, rounds, batch):
    """All different, and a tenth failing for reasons that are all different too."""
    rng, picks = random.Random(1), []
    places = [(0, None), *((round, arm) for round in range(1, rounds + 1) for arm in arms)]
    for replicate in range(replicates):
        for round, arm in places * batch:
            word = "".join(rng.choices("abcdefgh", k=12))
            outcome = Outcome("ok", {name: rng.uniform(0, 4) for name in metrics})
            if rng.random() < 0.1:
                outcome = Outcome("failed", reason=word)
            picks.append(
                pick(replicate, round, arm, {"x": rng.random(), "kind": word[:2], "text": word}, outcome)
            )
    return picks
