"""What attempts reserve and spend."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

from trialfleet_core.digests import Json
from trialfleet_core.study.spec import Budget

_MONEY = ("usd", "estimated_usd")


@dataclass(frozen=True)
class Usage:
    """An amount of everything that a budget can limit, apart from time."""

    usd: Decimal = Decimal(0)
    input_tokens: int = 0
    output_tokens: int = 0
    model_calls: int = 0
    evaluations: int = 0
    # When a server does not report a call's usage, the amounts above include the most that the call can
    # have used. These say how much of them is such an estimate.
    estimated_usd: Decimal = Decimal(0)
    estimated_input_tokens: int = 0
    estimated_output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that the server read from its cache."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that the model spent on reasoning."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def estimated(self) -> "Usage":
        return Usage(self.estimated_usd, self.estimated_input_tokens, self.estimated_output_tokens)

    @property
    def measured(self) -> "Usage":
        """The part that is known to have been used."""
        total = replace(self, estimated_usd=Decimal(0), estimated_input_tokens=0, estimated_output_tokens=0)
        return total - self.estimated

    def as_estimate(self) -> "Usage":
        """The same amount, with its tokens and money marked as estimates. Its count of calls is exact."""
        return replace(
            self,
            estimated_usd=self.usd,
            estimated_input_tokens=self.input_tokens,
            estimated_output_tokens=self.output_tokens,
        )

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: int) -> "Usage":
        return Usage(*(amount * times for amount in vars(self).values()))

    def __sub__(self, other: "Usage") -> "Usage":
        return self + other * -1

    def exceeds(self, budget: Budget) -> str | None:
        """The name of the first budget key whose limit this amount exceeds, if any."""
        for key in ("usd", "tokens", "model_calls", "evaluations"):
            limit = getattr(budget, key)
            if limit is not None and getattr(self, key) > limit:
                return key
        return None

    def to_json(self) -> Json:
        """Amounts of zero are left out. Money is written as a string, which keeps it exact."""
        return {key: f"{value:f}" if key in _MONEY else value for key, value in vars(self).items() if value}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        money: Json = {key: Decimal(data.get(key, 0)) for key in _MONEY}
        return cls(**data | money)
