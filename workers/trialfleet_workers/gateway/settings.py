"""`[gateway]`: the models and tools that a program may use, and its caps."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Budget
from trialfleet_workers.gateway.tools import Tool
from trialfleet_workers.models.settings import ModelSettings

METRICS = ("tokens", "usd", "model_calls", "tool_calls")
"""The metrics that the gateway measures. Values that a program prints for them are ignored."""
OVER_BUDGET = "a model call did not fit in the part of [budget] that was reserved for this attempt"


class Caps(Section):
    """`[gateway.proposer]` and its like: one program's caps, in place of the shared ones."""

    model_calls: int | None = Field(None, ge=0, le=100_000)
    tokens: int | None = Field(None, ge=1, le=10**10)
    usd: Annotated[Decimal, Field(gt=0)] | None = None
    tool_calls: int | None = Field(None, ge=0, le=100_000)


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
