"""Validates the model's answers. An answer with any error is invalid as a whole, and is never repaired."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trialfleet_core.digests import Json
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.study.spec import Metric
from trialfleet_workers.models.structured import invalid_reply
from trialfleet_workers.plugins.interfaces import Card


class _Answer(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class _Card(_Answer):
    text: Annotated[str, Field(pattern=r"\S")]
    cites: Annotated[list[str], Field(min_length=1)]


class _Cards(_Answer):
    cards: list[_Card]


class _Quantiles(_Answer):
    p10: float
    p50: float
    p90: float


class _Forecast(_Answer):
    cites: list[str]
    success: float
    metrics: dict[str, _Quantiles]


class _Forecasts(_Answer):
    forecasts: dict[str, _Forecast]


A = TypeVar("A", bound=_Answer)


def read_cards(answer: Json, citable: Mapping[str, str]) -> list[Card]:
    """`citable` maps each short id in the prompt to the id of the option that it stands for."""
    return [
        Card(f"c{number}", card.text.strip(), _cited(card.cites, citable))
        for number, card in enumerate(_parse(_Cards, answer).cards, 1)
    ]


def read_forecast(
    answer: Json, options: Sequence[str], metrics: Sequence[Metric], citable: Mapping[str, str]
) -> tuple[Forecast, list[list[str]]]:
    """The forecast, and what each option's forecast cites, both in the order of `options`."""
    given = _parse(_Forecasts, answer).forecasts
    _require_exactly("option", options, given)
    forecasts, names = [given[option] for option in options], [metric.name for metric in metrics]
    for one in forecasts:
        _require_exactly("metric", names, one.metrics)
    quantiles = [[(q.p10, q.p50, q.p90) for q in map(one.metrics.__getitem__, names)] for one in forecasts]
    forecast = Forecast(np.array([one.success for one in forecasts]), np.array(quantiles))
    forecast.check(len(options), len(metrics))
    return forecast, [_cited(one.cites, citable) for one in forecasts]


def _parse(shape: type[A], answer: Json) -> A:
    try:
        return shape.model_validate(answer)
    except ValidationError as error:
        first = error.errors()[0]
        raise invalid_reply(
            f"is wrong at {'.'.join(map(str, first['loc']))!a:.100}: {first['msg']}"
        ) from None


def _require_exactly(what: str, wanted: Collection[str], given: Collection[str]) -> None:
    if missing := [name for name in wanted if name not in given]:
        raise invalid_reply(f"leaves out the {what} {missing[0]!r}")
    if extra := set(given) - set(wanted):
        raise invalid_reply(f"has the {what} {min(extra)!a:.60}, which was not asked for")


def _cited(cites: Sequence[str], citable: Mapping[str, str]) -> list[str]:
    if unknown := [cite for cite in cites if cite not in citable]:
        raise invalid_reply(f"cites {unknown[0]!a:.60}, which it was not shown")
    return list(dict.fromkeys(citable[cite] for cite in cites))
