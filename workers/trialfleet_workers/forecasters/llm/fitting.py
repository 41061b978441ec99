"""How much of the evidence, and of the cards, fits in a prompt."""

from collections.abc import Iterable, Sequence

from pydantic_core import to_json

from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.space.options import Column, Option, Value
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.llm.prompts import card_rows, evidence_rows
from trialfleet_workers.models.settings import token_upper_bound
from trialfleet_workers.plugins.interfaces import Card

LONGEST_NUMBER = -1.2345678901234567e-100
ID_TOKENS = 16
"""Added for each row, because its id may get longer when it is renumbered, and is also in the schema."""


def row_tokens(row: Json) -> int:
    """A row is JSON inside a JSON string, so its quotes are counted as escaped."""
    return token_upper_bound(to_json(row).decode()) + ID_TOKENS


def fit_evidence(
    evidence: Sequence[Observation], metrics: Sequence[Metric], free_tokens: int, seed: int
) -> list[Observation]:
    """All of the evidence if it fits. Otherwise alternate between the best remaining row and a random one.

    Rows are ranked by the outcomes that the arm is shown, so the choice leaks nothing true to the placebo.
    """
    drawn = shuffled(range(len(evidence)), derive_seed(seed, "evidence that fits"))
    best = sorted(drawn, key=lambda index: evidence[index].outcome.standing(metrics), reverse=True)
    order = dict.fromkeys(index for pair in zip(best, drawn, strict=True) for index in pair)
    return [evidence[index] for index in _indexes_that_fit(evidence_rows(evidence), order, free_tokens)]


def fit_cards(cards: Sequence[Card], free_tokens: int) -> list[Card]:
    return [cards[index] for index in _indexes_that_fit(card_rows(cards), range(len(cards)), free_tokens)]


def largest_option(columns: Sequence[Column]) -> Option:
    """An option that takes at least as much room as any in the search space."""
    return Option("", {column.name: _longest_level(column) for column in columns})


def _longest_level(column: Column) -> Value:
    if column.range:
        return LONGEST_NUMBER
    return max(column.levels, key=lambda level: token_upper_bound(to_json(level).decode()))


def _indexes_that_fit(rows: Sequence[Json], order: Iterable[int], free_tokens: int) -> list[int]:
    kept = []
    for index in order:
        if (size := row_tokens(rows[index])) <= free_tokens:
            kept.append(index)
            free_tokens -= size
    return sorted(kept)
