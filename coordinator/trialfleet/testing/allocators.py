"""The conformance suite that every allocator must pass."""

from collections.abc import Callable, Sequence

import numpy as np

from trialfleet.testing.suite import PENDING, BoundPlugin, Suite, Table, require_repeatable
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.space.options import Catalogue, Option
from trialfleet_workers.plugins.interfaces import AllocateRequest
from trialfleet_workers.runtime.actions import ACTIONS


class AllocatorSuite(Suite):
    role = "allocator"

    def test_it_picks_a_batch_of_any_size_with_or_without_evidence(self) -> None:
        with self._bound(metrics={"score": "max", "cost": {"goal": "min", "at_most": -1}}) as bound:
            for evidence in ([], bound.evidence(3, lambda _: None), bound.evidence(3, lambda _: 1e6)):
                for batch in (1, 5, len(bound.options)):
                    _picks(bound, bound.options, lambda params: params["x"], evidence, batch)

    def test_it_picks_a_whole_batch_while_picks_are_pending(self) -> None:
        with self._bound(metrics={"score": "max", "cost": {"goal": "min", "at_most": -1}}) as bound:
            for evidence in ([], bound.evidence(3, lambda _: 1e6)):
                for batch, pending in (1, PENDING), (5, PENDING[:1]), (len(bound.options), PENDING):
                    _picks(bound, bound.options, lambda params: params["x"], evidence, batch, pending=pending)

    def test_it_answers_a_request_alike_every_time_and_in_any_thread(self) -> None:
        with self._bound() as bound:
            require_repeatable(lambda seed: _picks(bound, bound.options, lambda p: p["x"] // 6, seed=seed))

    def test_row_order_breaks_no_tie(self) -> None:
        with self._bound() as bound:
            orders = bound.options, bound.options.take(range(len(bound.options))[::-1])
            ahead, back = ({one.id for one in _picks(bound, order, lambda _: 1)} for order in orders)
            assert ahead == back, (
                "ties follow the order of rows; break them with options.tie_break_keys(request.seed)"
            )

    def test_it_follows_the_goal(self) -> None:
        for goal, best in ("max", 11), ("min", 0):
            with self._bound(metrics={"score": goal}) as bound:
                picks = _picks(bound, bound.options, lambda params: 100 * params["x"])
                assert best in [one.params["x"] for one in picks], f"no pick is best for the goal {goal}"


def _picks(
    bound: BoundPlugin,
    options: Catalogue,
    median: Callable[[Table], float],
    evidence: Sequence[Observation] = (),
    batch: int = 3,
    seed: int = 1,
    pending: Sequence[Option] = (),
) -> list[Option]:
    medians = np.array([[median(option.params)] * len(bound.metrics) for option in options], np.float64)
    forecast = Forecast(np.full(len(options), 0.9), medians[:, :, None] + np.array([-1.0, 0.0, 1.0]))
    request = AllocateRequest(options, forecast, evidence, bound.metrics, batch, seed, pending)
    return list(options.take(ACTIONS["allocate"].answer(bound.plugin, request, {}, bound.context())["rows"]))
