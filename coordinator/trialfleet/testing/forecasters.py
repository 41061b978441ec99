"""The conformance suite that every forecaster must pass."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from trialfleet.testing.suite import PENDING, BoundPlugin, Suite, require_repeatable
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_workers.plugins.interfaces import Card, ForecastRequest, ReflectRequest
from trialfleet_workers.runtime.actions import ACTIONS


class ForecasterSuite(Suite):
    role = "forecaster"
    learns: ClassVar[bool] = True
    """Whether its forecasts are meant to follow the evidence."""
    deterministic: ClassVar[bool] = True
    """Whether the same request always gets the same answer."""

    def test_it_forecasts_without_evidence(self) -> None:
        with self._bound() as bound:
            _forecast(bound, [])

    def test_it_forecasts_from_one_observation(self) -> None:
        with self._bound() as bound:
            _forecast(bound, bound.evidence(1, lambda params: 3))

    def test_it_forecasts_when_some_or_all_of_the_evidence_failed(self) -> None:
        with self._bound() as bound:
            _forecast(bound, bound.evidence(12, lambda params: params["x"] if params["x"] % 2 else None))
            _forecast(bound, bound.evidence(5, lambda params: None))

    def test_it_forecasts_when_every_outcome_is_equal(self) -> None:
        with self._bound() as bound:
            _forecast(bound, bound.evidence(8, lambda params: 0))

    def test_it_forecasts_metrics_of_any_size(self) -> None:
        with self._bound() as bound:
            _forecast(bound, bound.evidence(8, lambda params: params["x"] * -1e30))
            _forecast(bound, bound.evidence(8, lambda params: params["x"] * 1e-30))

    def test_it_takes_repeated_options_and_values_outside_the_space(self) -> None:
        with self._bound() as bound:
            outside = Observation(Option.of({"mode": "z", "x": 99.5}), Outcome("ok", {"score": 1.0}))
            _forecast(bound, [*bound.evidence(4, lambda _: 1), *bound.evidence(4, lambda _: 2), outside])

    def test_it_forecasts_while_picks_are_pending(self) -> None:
        with self._bound() as bound:
            _forecast(bound, [], pending=PENDING[:1])
            _forecast(bound, bound.evidence(1, lambda params: 3), pending=PENDING)

    def test_it_forecasts_every_metric(self) -> None:
        with self._bound(metrics={"score": "max", "cost": {"goal": "min", "at_most": 5}}) as bound:
            _forecast(bound, bound.evidence(8, lambda params: params["x"]))

    def test_it_forecasts_a_single_option(self) -> None:
        with self._bound() as bound:
            _forecast(bound, bound.evidence(8, lambda params: params["x"]), bound.options.take([20]))

    def test_it_takes_every_kind_of_parameter(self) -> None:
        grid = {
            "rate": {"min": 1e-5, "max": 1, "log": True},
            "depth": [None, 1, 2.5],
            "on": [True, False],
            "mixed": ["auto", 4],
            "fixed": [7],
            "prompt": ["Answer in one word.", "Think step by step, then answer."],
        }
        with self._bound({"grid": grid, "text": ["prompt"]}) as bound:
            _forecast(bound, bound.evidence(12, lambda params: params["rate"]))

    def test_it_answers_a_request_alike_every_time_and_in_any_thread(self) -> None:
        if self.deterministic:
            with self._bound() as bound:

                def answer(seed: int) -> bytes:
                    evidence = bound.evidence(4 + seed, lambda params: params["x"] * seed)
                    return _forecast(bound, evidence, seed=seed).encode()

                require_repeatable(answer)

    def test_its_medians_follow_the_evidence_in_the_metrics_own_units(self) -> None:
        for goal in ("max", "min") if self.learns else ():
            with self._bound(metrics={"score": goal}) as bound:
                evidence = bound.evidence(24, lambda params: 1000 + 10 * params["x"])
                truth = np.array([option.params["x"] for option in bound.options], np.float64)
                rows = len(evidence) + np.argsort(truth[len(evidence) :], kind="stable")
                options, truth = bound.options.take(rows), truth[rows]
                medians = _forecast(bound, evidence, options).quantiles[:, 0, 1]
                assert 900 < medians.mean() < 1200, "the forecast is not in the metric's own units"
                assert medians.std() > 1 and np.corrcoef(medians, truth)[0, 1] > 0.6, (
                    f"with the goal {goal}, the forecast does not rise where the evidence does; "
                    "keep the order of request.options, and do not flip signs"
                )


def _forecast(
    bound: BoundPlugin,
    evidence: Sequence[Observation],
    options: Catalogue | None = None,
    seed: int = 1,
    pending: Sequence[Option] = (),
) -> Forecast:
    """Ask for a forecast, and assert that it is valid and that the request, which is shared, is unchanged."""
    options = bound.options if options is None else options
    evidence = sorted(evidence, key=lambda one: one.option.id)
    before = options.encode(), repr(evidence)
    cards = []
    if bound.traits.reflects:
        request = ReflectRequest(evidence, bound.metrics, seed)
        cards = [
            Card(**card)
            for card in ACTIONS["reflect"].answer(bound.plugin, request, {}, bound.context())["cards"]
        ]
    asked = ForecastRequest(options, evidence, bound.metrics, seed, cards, pending)
    forecast: Forecast = bound.plugin.forecast(asked, bound.context())
    forecast.check(len(options), len(bound.metrics))
    assert (options.encode(), repr(evidence)) == before, "the forecaster changed its request"
    return forecast
