"""Spaces, forecasts and allocations with no run around them."""

from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Metric, Options
from trialfleet_workers.allocators.improvement import ExpectedImprovement
from trialfleet_workers.forecasters.gp import GaussianProcess
from trialfleet_workers.plugins.interfaces import AllocateRequest, ForecastRequest

SCORE = (Metric(name="score", goal="max"),)


def grid(parameters, **keys):
    return Space.from_grid(Options.parse({"grid": parameters, **keys}))


def observe(options, measure):
    """`measure` takes the parameters by name, and gives a score, metrics by name, or `None` to fail."""
    evidence = []
    for option in options:
        result = measure(**option.params)
        metrics = result if isinstance(result, dict) else {"score": result}
        evidence.append(Observation(option, Outcome("failed") if result is None else Outcome("ok", metrics)))
    return sorted(evidence, key=lambda one: one.option.id)


def forecast(options, evidence, metrics=SCORE, forecaster=None, seed=1):
    """A checked forecast, as the allocator gets it."""
    made = (forecaster or GaussianProcess()).forecast(ForecastRequest(options, evidence, metrics, seed), None)
    made.check(len(options), len(metrics))
    return Forecast.decode(made.encode())


def allocate(options, expected, evidence=(), metrics=SCORE, batch=5, seed=1, pending=(), **settings):
    request = AllocateRequest(options, expected, evidence, metrics, batch, seed, pending)
    rows = ExpectedImprovement(**settings).allocate(request, None)
    assert len(set(rows)) == len(rows) == batch
    return list(options.take(rows))


def search(space, measure, metrics=SCORE, rounds=6, seed=1):
    """The evidence after a sample of 10 and batches of 5."""
    evidence = observe(space.sample(10, seed), measure)
    for number in range(rounds):
        taken = [one.option.id for one in evidence]
        if space.listed is None:
            ranked = sorted(evidence, key=lambda one: one.outcome.standing(metrics), reverse=True)
            options = space.draw(500, seed * 100 + number, [one.option for one in ranked], taken)
        else:
            options = space.listed.take(space.listed.rows_without(taken))
        picks = allocate(options, forecast(options, evidence, metrics), evidence, metrics, seed=number)
        evidence += observe(picks, measure)
    return evidence
