"""What attempts reserve and spend."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from trialfleet_core.digests import Json
from trialfleet_core.study.spec import Budget


@dataclass(frozen=True)
class Usage:
    """An amount of everything that a budget can limit, apart from time."""

    usd: Decimal = Decimal(0)
    input_tokens: int = 0
    output_tokens: int = 0
    model_calls: int = 0
    evaluations: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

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
        return {key: f"{value:f}" if key == "usd" else value for key, value in vars(self).items() if value}

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(**{**data, "usd": Decimal(data.get("usd", 0))})
