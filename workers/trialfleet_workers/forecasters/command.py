"""The `command` forecaster: any program that turns evidence into forecasts."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trialfleet_core.digests import Json, derive_seed
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import missing_key
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_workers.gateway.binding import max_gateway_usage, with_gateway
from trialfleet_workers.gateway.recording import RecordedCalls
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Forecaster, ForecastRequest
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.program import Command, Invocation, Program
from trialfleet_workers.programs.results import InvalidReply, ProgramResult
from trialfleet_workers.sandboxes.excerpts import shortened
from trialfleet_workers.sandboxes.output import MAX_LINE_BYTES, Mask

_BYTES_PER_METRIC = 256
_MAX_REASON_LENGTH = 2000


class _OptionForecast(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    option: str
    success: float = 1
    metrics: dict[str, Annotated[list[float], Field(min_length=3, max_length=3)]]


class _Reply(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    forecasts: list[_OptionForecast]


class CommandForecaster(Program, Forecaster):
    version = "1"

    command: Command
    unknown_metrics: bool = False

    @property
    def takes_unknown_metrics(self) -> bool:  # type: ignore[override]
        """Only if the study says so, since a program may rely on every success having every metric."""
        return self.unknown_metrics

    def arguments(self) -> Sequence[str]:
        return self.command

    def bind(self, pinning: Pinning) -> Traits:
        traits = super().bind(pinning)
        return with_gateway(traits, self, pinning) if pinning.rules.shared_gateway else traits

    def worst_case(self, request: object, context: Context) -> Usage:
        return max_gateway_usage(context.data)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        return max_gateway_usage(traits.data)

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        program_input = _program_input(request)
        max_line_bytes = MAX_LINE_BYTES + len(request.options) * len(request.metrics) * _BYTES_PER_METRIC
        call = Invocation(self.command, program_input, max_line_bytes=max_line_bytes)
        result = self._run_with_gateway(call, request.seed, context)
        try:
            if result.failure:
                raise InvalidReply(result.failure)
            entries = _in_order(
                _entries(result.reply(), result.mask), [one["option"] for one in program_input["options"]]
            )
            forecast = _arrays(entries, [metric.name for metric in request.metrics], result.mask)
        except InvalidReply as problem:
            reason = shortened(result.mask.text(str(problem)), _MAX_REASON_LENGTH)
            raise Fault(f"no forecast: {reason}", FaultKind.INVALID) from None
        forecast.check(len(request.options), len(request.metrics))
        return forecast

    def _run_with_gateway(self, call: Invocation, seed: int, context: Context) -> ProgramResult:
        if "gateway" not in context.data:
            return self.run(call, context)
        from trialfleet_workers.gateway.session import serving  # imports Tornado, which is slow

        with serving(context, derive_seed(seed, "attempt", context.attempt)) as gateway:
            if context.attempt:  # the recorded replies led to an invalid forecast, and would again
                gateway.earlier = RecordedCalls()
            return self.run(gateway.attach(call), gateway.context)


def _program_input(request: ForecastRequest) -> Json:
    unfinished = [observation.to_json() for observation in request.unfinished]
    return ({"unfinished": unfinished} if unfinished else {}) | {
        "seed": request.seed,
        "metrics": [metric.model_dump(exclude_none=True) for metric in request.metrics],
        "parameters": [{"name": column.name, "kind": column.kind} for column in request.options.columns],
        "evidence": [
            {key: value for key, value in observation.to_json().items() if key != "reason"}
            for observation in request.evidence
        ],
        "options": [{"option": option.id, "params": option.params} for option in request.options],
    }


def _entries(reply: Json, mask: Mask) -> list[_OptionForecast]:
    try:
        return _Reply.model_validate(reply).forecasts
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        if first["type"] == "missing":
            keys = map(mask.text, first["input"])
            raise InvalidReply(missing_key(f'"{place}"', str(first["loc"][-1]), keys)) from None
        raise InvalidReply(f"{place}: {first['msg'].replace(' after validation', '')}") from None


def _in_order(entries: list[_OptionForecast], ids: list[str]) -> list[_OptionForecast]:
    found: dict[str, _OptionForecast | None] = dict.fromkeys(ids)
    for entry in entries:
        if entry.option not in found:
            raise InvalidReply(f'the option "{entry.option}" is not eligible')
        if found[entry.option] is not None:
            raise InvalidReply(f'the option "{entry.option}" is there twice')
        found[entry.option] = entry
    if missing := [option for option, entry in found.items() if entry is None]:
        raise InvalidReply(f'{len(missing):,} of {len(ids):,} options are missing, such as "{missing[0]}"')
    return [entry for entry in found.values() if entry]


def _arrays(entries: list[_OptionForecast], names: list[str], mask: Mask) -> Forecast:
    for entry in entries:
        for name in names:
            if name not in entry.metrics:
                keys = map(mask.text, entry.metrics)
                raise InvalidReply(missing_key(f'the metric "{name}" of an option', name, keys, names))
    quantiles = [[entry.metrics[name] for name in names] for entry in entries]
    return Forecast(np.array([entry.success for entry in entries]), np.array(quantiles))
