"""Reading steps from a program's output while it runs."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache

from trialfleet_core.digests import Json
from trialfleet_core.protocol.steps import STEP
from trialfleet_workers.evaluators.values import Reduction, as_number, flattened
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import EvaluateRequest
from trialfleet_workers.sandboxes.output import Mask, without_escapes

_QUOTED_STEP = f'"{STEP}"'


class StepReader:
    """Reports each step to the context, and reduces the metrics. Its memory does not grow with the steps."""

    def __init__(
        self, request: EvaluateRequest, context: Context, patterns: Mapping[str, re.Pattern[str]], mask: Mask
    ) -> None:
        self._context, self._metric = context, next(iter(request.metrics), "")
        self._masked = lru_cache(256)(mask.text) if mask.longest else None
        pattern = context.prune.pattern if context.prune else None
        self._step_pattern = re.compile(pattern) if pattern else None
        self._patterns = {name: one for name, one in patterns.items() if name in context.reduce}
        # A script that needs a pattern for its steps has no other way to give its result.
        implied = {self._metric: "last"} if pattern else {}
        self.steps = Reduction(implied | dict(context.reduce))
        self.matches = {stream: Reduction(context.reduce) for stream in ("stdout", "stderr")}
        """What the `patterns` of the metrics that have a `reduce` have matched in each stream."""
        self.last_values: Json = {}
        """Those of the latest step."""
        self.resumed_values: Json = {}
        """Those of the step at which the checkpoint was saved, until this attempt reports one."""
        self.decode: Callable[[str, Json], Json] = lambda stream, line: line
        """Gives the values in a step line."""
        self.listeners: list[Callable[[float], None]] = []
        """Called with each step after it was reported. No output is read until they return."""

    def read(self, stream: str, lines: bytes) -> None:
        """`lines` are whole lines of "stdout" or "stderr"."""
        if not (self._step_pattern or self._patterns or _QUOTED_STEP.encode() in lines):
            return
        for line in without_escapes(lines).decode(errors="replace").split("\n"):
            for name, pattern in self._patterns.items():
                for text in pattern.findall(line):
                    self.matches[stream].add({name: as_number(text)})
            if values := _step_line(line):
                self._add(values[STEP], flattened(self.decode(stream, values)))
            elif self._step_pattern and (found := self._step_pattern.search(line)):
                groups = {name: as_number(text) for name, text in found.groupdict().items() if text}
                step, value = groups.pop(STEP, None), groups.pop("value", None)
                if isinstance(step, float) and value is not None:
                    self._add(int(step) if step.is_integer() else step, groups | {self._metric: value})

    def _add(self, step: float, values: Json) -> None:
        self.steps.add(values)
        self.last_values, self.resumed_values = values, {}
        safe = {self._masked(name): value for name, value in values.items()} if self._masked else values
        self._context.report_step(step, safe)
        for listener in self.listeners:
            listener(step)


def _step_line(line: str) -> Json | None:
    """The line as a JSON object, if it is one and has a number as its step."""
    if _QUOTED_STEP not in line or not (line := line.lstrip("\ufeff \t")).startswith("{"):
        return None
    try:
        values: Json = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return values if type(values.get(STEP)) in (int, float) else None
