"""The study's `[prune]` table: the steps at which an evaluation is judged."""

import re

from pydantic import Field, field_validator

from trialfleet_core.study.sections import Section

MAX_STEP = 2**53


class Prune(Section):
    """An evaluation is judged at the rungs `grace`, `grace * factor`, `grace * factor**2` and so on."""

    grace: int = Field(ge=1, le=MAX_STEP)
    factor: float = Field(3, ge=1.1, le=1000)
    pattern: str | None = None

    @field_validator("pattern")
    @classmethod
    def _has_both_groups(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        try:
            groups = re.compile(pattern).groupindex
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a valid regular expression: {error}") from None
        if not {"step", "value"} <= groups.keys():
            raise ValueError(
                'needs groups named "step" and "value", '
                r"as in 'epoch (?P<step>\d+).*val_loss: (?P<value>\S+)'"
            )
        return pattern

    def rung_after(self, step: float) -> int:
        """The lowest rung above `step`."""
        rung = self.grace
        while rung <= step:
            rung = max(round(rung * self.factor), rung + 1)
        return rung

    def rung_of(self, step: float) -> int | None:
        """The highest rung that `step` has reached, if any."""
        reached, rung = None, self.grace
        while rung <= step:
            reached, rung = rung, max(round(rung * self.factor), rung + 1)
        return reached
