"""`[gateway]`: the models and tools that a program may use, and its caps."""

import re
from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from trialfleet_core.digests import Json
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Budget
from trialfleet_workers.gateway.tools import Tool
from trialfleet_workers.models.settings import NEEDS_PRICE, ModelSettings
from trialfleet_workers.plugins.pinning import Pinning
from trialfleet_workers.programs.confinement import Confinement

METRICS = ("tokens", "usd", "model_calls", "tool_calls")
"""The metrics that the gateway measures. Values that a program prints for them are ignored."""


class GatewaySettings(Section):
    models: dict[str, ModelSettings] = {}
    tools: dict[str, Tool] = {}
    model_calls: int = Field(100, ge=1, le=100_000)
    tokens: int = Field(200_000, ge=1, le=10**10)
    usd: Annotated[Decimal, Field(gt=0)] | None = None
    tool_calls: int = Field(100, ge=1, le=100_000)

    @field_validator("models", mode="before")
    @classmethod
    def _named_models(cls, models: Any) -> Any:
        if not isinstance(models, Mapping):
            raise ValueError("must have a table for each model, such as [gateway.models.small]")
        return {
            name: {"model": name, **table} if isinstance(table, Mapping) else table
            for name, table in models.items()
        }

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.models and not self.tools:
            raise ValueError("has no models or tools; add [gateway.models.NAME] or [gateway.tools.NAME]")
        for name in self.tools:
            if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
                raise ValueError(
                    f'has a tool "{name:.80}", but a name is 1 to 64 letters, digits, "_" or "-"'
                )
        return self

    @property
    def caps(self) -> Budget:
        return Budget(usd=self.usd, tokens=self.tokens, model_calls=self.model_calls)

    @property
    def max_usage(self) -> Usage:
        """The most that the caps allow one evaluation to use, with every token at its highest price."""
        if not self.models:
            return Usage()
        longest = max(model.max_output_tokens for model in self.models.values())
        output_tokens = min(self.tokens, self.model_calls * longest)
        prices = [model.price for model in self.models.values() if model.price]
        input_price = max((price.highest_input for price in prices), default=Decimal(0))
        output_price = max([input_price, *(price.output for price in prices)])
        usd = (input_price * (self.tokens - output_tokens) + output_price * output_tokens) / 1_000_000
        return Usage(min(usd, self.usd or usd), self.tokens - output_tokens, output_tokens, self.model_calls)


def with_gateway(traits: Traits, program: Confinement, pinning: Pinning) -> Traits:
    """Add the study's gateway, if it has one, to the traits of the plug-in that runs `program`."""
    if pinning.study.gateway is None:
        return traits
    settings = GatewaySettings.parse(_with_inherited_sandbox(pinning.study.gateway, program), "gateway")
    _check_models(settings, program, pinning)
    tools = {name: _bind_tool(name, tool, program, pinning) for name, tool in settings.tools.items()}
    confined = traits.confined and all(tool.confined for tool in tools.values())
    if settings.models and not confined:
        pinning.warnings.append(
            'with isolation = "process", a program can bypass the gateway and its [gateway] caps; '
            'use "bubblewrap" or "podman" to enforce them'
        )
    if limit := settings.max_usage.exceeds(pinning.study.budget):
        pinning.warnings.append(
            f"no evaluation can start: each reserves {limit} = {getattr(settings.max_usage, limit)}, which "
            f"is more than the budget; set a lower cap in [gateway] {limit}"
        )
    data = {
        "settings": settings.model_dump(mode="json", exclude_defaults=True),
        "tools": {name: tool.data for name, tool in tools.items()},
    }
    changes = {
        "data": traits.data | {"gateway": data},
        "metered": bool(settings.models),
        "confined": confined,
    }
    return traits.model_copy(update=changes)


def max_gateway_usage(data: Json) -> Usage:
    """The most that one execution of a program can use. `data` is that of its traits or its context."""
    return GatewaySettings.parse(data["gateway"]["settings"]).max_usage if "gateway" in data else Usage()


def _with_inherited_sandbox(table: Json, program: Confinement) -> Json:
    """A tool's arguments come from the program, so by default it is confined as the program is."""
    if not isinstance(tools := table.get("tools"), Mapping):
        return table

    def confined(tool: object) -> object:
        if not isinstance(tool, dict) or tool.get("isolation", program.isolation) != program.isolation:
            return tool
        return {"isolation": program.isolation, "image": program.image} | tool

    return table | {"tools": {name: confined(tool) for name, tool in tools.items()}}


def _check_models(settings: GatewaySettings, program: Confinement, pinning: Pinning) -> None:
    study = pinning.study
    priced = {
        "[budget]": study.budget.usd is not None,
        "[gateway]": settings.usd,
        "[metrics]": "usd" in study.metrics,
    }
    for name, model in settings.models.items():
        place = f"[gateway.models.{name}]"
        if model.price is None and (table := next(filter(priced.get, priced), None)):
            raise BadInput(f"{table} usd {NEEDS_PRICE.format(place=place)}")
        if model.key_variable in (*program.passed_variables, *program.literal_variables):
            raise BadInput(
                f"[{pinning.place}] env passes {model.key_variable}, the key of {place}, so the program "
                "could bypass the caps; remove it, since the gateway adds the key"
            )
        if cap := model.max_usage(model.request({}, 0)).exceeds(settings.caps):
            raise BadInput(
                f"[gateway] {cap} is too low for one call to {place}, which may write "
                f"{model.max_output_tokens:,} tokens; raise it, or lower max_output_tokens"
            )


def _bind_tool(name: str, tool: Tool, program: Confinement, pinning: Pinning) -> Traits:
    place = f"gateway.tools.{name}"
    if tool.image not in (None, program.image):
        raise BadInput(f"[{place}] must use the same image as [{pinning.place}], which the run pins")
    return tool.bind(replace(pinning, place=place))
