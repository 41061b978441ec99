"""The `llm` forecaster: its study keys, how it sizes its tasks, and the one model call of each task."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from trialfleet_core.digests import Json, encode
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.evidence import by_id
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.protocol.outcomes import MAX_NOTES, Observation, Outcome
from trialfleet_core.protocol.plan import Traits
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.study.spec import Metric, guiding
from trialfleet_workers.forecasters.llm import prompts
from trialfleet_workers.forecasters.llm.answers import read_cards, read_forecast
from trialfleet_workers.forecasters.llm.fitting import (
    LONGEST_NUMBER,
    fit_cards,
    fit_evidence,
    largest_option,
    row_tokens,
)
from trialfleet_workers.models.settings import ModelSettings
from trialfleet_workers.models.structured import StructuredPrompt
from trialfleet_workers.plugins.context import Context
from trialfleet_workers.plugins.interfaces import Card, Forecaster, ForecastRequest, ReflectRequest
from trialfleet_workers.plugins.pinning import Pinning

DEFAULT_SHORTLIST = 100
LARGEST_DEFAULT_CHUNK = 25
MAX_CARDS = 12

# Typical lengths of the parts of an answer. An answer is planned to take half of `max_output_tokens`,
# which leaves the other half for thinking.
CARD_TOKENS = 160
OPTION_TOKENS = 30
METRIC_TOKENS = 35

Citable = dict[str, str]
"""Maps each short id in a prompt to the id of the option or card that it stands for."""


class LanguageModel(ModelSettings, Forecaster):
    version: ClassVar[str] = "1"
    takes_unknown_metrics: ClassVar[bool] = True
    model_config = ConfigDict(serialize_by_alias=True)

    instructions: str = ""
    reflects: bool = Field(True, alias="reflect")  # `reflect` is also the name of a method
    shortlist: int | None = Field(None, ge=1, le=1_000_000)
    chunk: int | None = Field(None, ge=1, le=1000)
    context_tokens: int = Field(128_000, ge=1)

    def bind(self, pinning: Pinning) -> Traits:
        study, place = pinning.study, f"[{pinning.place}]"
        self.require_price(study.budget, place)
        shortlist = self.shortlist or max(DEFAULT_SHORTLIST, 4 * study.design.batch)
        if shortlist < study.design.batch:
            raise BadInput(f"{place} shortlist is {shortlist}, but must be at least [design] batch")
        return Traits(metered=True, reflects=self.reflects, shortlist=shortlist, chunk=self._chunk(pinning))

    def worst_case(self, request: Any, context: Context) -> Usage:
        if isinstance(request, ReflectRequest):
            return (
                self._reflection(request)[0].max_usage(self)
                if request.evidence or request.unfinished
                else Usage()
            )
        return self._forecasting(request)[0].max_usage(self)

    def estimate(self, traits: Traits, pinning: Pinning) -> Usage:
        design, metrics = pinning.study.design, guiding(pinning.study.metrics.values())
        eligible = max(len(pinning.listed) - design.sample, 0) if pinning.listed else design.candidates
        seen = design.sample + (design.batch * max(design.rounds - 1, 0) + 1) // 2
        evidence = self.context_tokens if pinning.study.memory else seen * _evidence_tokens(pinning)
        total, known = Usage(), evidence
        if self.reflects:
            total = self._usage_with(
                prompts.reflection(self.instructions, metrics, [], self._max_cards), evidence
            )
            known = self.max_output_tokens + MAX_CARDS * row_tokens({"id": "c1", "text": ""})
        assert traits.shortlist and traits.chunk
        whole, rest = divmod(min(eligible, traits.shortlist), traits.chunk)
        total += self._usage_with(self._largest_prompt(pinning, traits.chunk), known) * whole
        return total + self._usage_with(self._largest_prompt(pinning, rest), known) if rest else total

    def reflect(self, request: ReflectRequest, context: Context) -> Sequence[Card]:
        if not (request.evidence or request.unfinished):
            return ()
        prompt, citable = self._reflection(request)
        if not citable:
            raise Fault("none of the evidence fits in a prompt; raise context_tokens", FaultKind.FATAL)
        context.observed["evidence_shown"] = len(citable)
        return read_cards(prompt.ask(self, request.seed, context), citable)

    def forecast(self, request: ForecastRequest, context: Context) -> Forecast:
        prompt, citable = self._forecasting(request)
        if not self.reflects:
            context.observed["evidence_shown"] = len(citable)
        asked = [row["id"] for row in prompt.data["options"]]
        answer = prompt.ask(self, request.seed, context)
        forecast, cites = read_forecast(answer, asked, request.metrics, citable)
        options = (option.id for option in request.options)
        context.attachments["citations"] = encode(dict(zip(options, cites, strict=True)))
        return forecast

    def _reflection(self, request: ReflectRequest) -> tuple[StructuredPrompt, Citable]:
        room = self._free_tokens(prompts.reflection(self.instructions, request.metrics, [], self._max_cards))
        rows, citable = _evidence_to_show(request, room)
        return prompts.reflection(self.instructions, request.metrics, rows, self._max_cards), citable

    def _forecasting(self, request: ForecastRequest) -> tuple[StructuredPrompt, Citable]:
        options = prompts.option_rows(request.options)
        room = self._free_tokens(self._prompt(request.metrics, [], options))
        if self.reflects:
            rows = prompts.card_rows(fit_cards(request.cards, room))
            citable = {row["id"]: row["id"] for row in rows}
        else:
            rows, citable = _evidence_to_show(request, room)
        return self._prompt(request.metrics, rows, options), citable

    def _prompt(self, metrics: Sequence[Metric], known: list[Json], options: list[Json]) -> StructuredPrompt:
        source = "cards" if self.reflects else "evidence"
        return prompts.forecasting(self.instructions, metrics, source, known, options)

    @property
    def _max_cards(self) -> int:
        return min(max(self.max_output_tokens // 2 // CARD_TOKENS, 1), MAX_CARDS)

    def _free_tokens(self, prompt: StructuredPrompt) -> int:
        return self.context_tokens - prompt.max_usage(self).tokens

    def _usage_with(self, prompt: StructuredPrompt, added_tokens: int) -> Usage:
        added = min(added_tokens, self._free_tokens(prompt))
        return self.cost(prompt.max_usage(self).input_tokens + added, self.max_output_tokens)

    def _largest_prompt(self, pinning: Pinning, options: int) -> StructuredPrompt:
        rows = prompts.option_rows([largest_option(pinning.columns)] * options)
        return self._prompt(guiding(pinning.study.metrics.values()), [], rows)

    def _chunk(self, pinning: Pinning) -> int:
        """The most options that fit in one answer and leave half of the prompt for cards or evidence."""
        each = OPTION_TOKENS + METRIC_TOKENS * len(guiding(pinning.study.metrics.values()))
        chunk = self.chunk or min(max(self.max_output_tokens // 2 // each, 1), LARGEST_DEFAULT_CHUNK)
        free = max(self._free_tokens(self._largest_prompt(pinning, 0)) // 2, _evidence_tokens(pinning))
        smallest = self.chunk or 1
        while chunk > smallest and self._free_tokens(self._largest_prompt(pinning, chunk)) < free:
            chunk -= 1
        if (short := _evidence_tokens(pinning) - self._free_tokens(self._largest_prompt(pinning, chunk))) > 0:
            raise BadInput(
                f"[{pinning.place}] context_tokens is {self.context_tokens:,}, but the smallest prompt and "
                f"its reply may need {self.context_tokens + short:,}; raise it, or lower max_output_tokens"
                f"{' or chunk' if chunk > 1 else ''}"
            )
        return chunk


def _evidence_to_show(request: ReflectRequest | ForecastRequest, room: int) -> tuple[list[Json], Citable]:
    evidence = fit_evidence(
        by_id([*request.evidence, *request.unfinished]), request.metrics, room, request.seed
    )
    rows = prompts.evidence_rows(evidence)
    return rows, {row["id"]: seen.option.id for row, seen in zip(rows, evidence, strict=True)}


def _evidence_tokens(pinning: Pinning) -> int:
    """The most tokens that one row of evidence can take."""
    notes = " " * MAX_NOTES if pinning.study.design.notes else None
    outcome = Outcome("ok", dict.fromkeys(pinning.study.metrics, LONGEST_NUMBER), notes)
    return row_tokens(prompts.evidence_rows([Observation(largest_option(pinning.columns), outcome)])[0])
