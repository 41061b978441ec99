"""How much of the evidence, and of the cards, fits in a prompt."""

from collections.abc import Iterable, Sequence

from pydantic_core import to_json

from trialfleet_core.digests import Json, derive_seed, shuffled
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.space.options import Column, Option, Value
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.llm.prompts import card_rows, evidence_rows
from trialfleet_workers.models.settings import most_tokens
from trialfleet_workers.plugins.interfaces import Card

LONGEST_NUMBER = -1.2345678901234567e-100
ID_TOKENS = 16
"""A row's id may grow when it is numbered, and is repeated in the schema."""


def row_tokens(row: Json) -> int:
    """A row is JSON inside a JSON string, so its quotes are counted as escaped."""
    return most_tokens(to_json(row).decode()) + ID_TOKENS


def fit_evidence(
    evidence: Sequence[Observation], metrics: Sequence[Metric], room: int, seed: int
) -> list[Observation]:
    """All of the evidence if it fits, and otherwise the best and one drawn by seed, in turn.

    "Best" goes by the outcomes that the arm is shown, so the rule tells the placebo nothing true.
    """
    drawn = shuffled(range(len(evidence)), derive_seed(seed, "evidence that fits"))
    best = sorted(drawn, key=lambda index: evidence[index].outcome.standing(metrics), reverse=True)
    order = dict.fromkeys(index for pair in zip(best, drawn, strict=True) for index in pair)
    return [evidence[index] for index in _fitting(evidence_rows(evidence), order, room)]


def fit_cards(cards: Sequence[Card], room: int) -> list[Card]:
    return [cards[index] for index in _fitting(card_rows(cards), range(len(cards)), room)]


def widest_option(columns: Sequence[Column]) -> Option:
    """An option that takes at least as much room as any in the search space."""
    return Option("", {column.name: _widest_level(column) for column in columns})


def _widest_level(column: Column) -> Value:
    if column.range:
        return LONGEST_NUMBER
    return max(column.levels, key=lambda level: most_tokens(to_json(level).decode()))


def _fitting(rows: Sequence[Json], order: Iterable[int], room: int) -> list[int]:
    kept = []
    for index in order:
        if (size := row_tokens(rows[index])) <= room:
            kept.append(index)
            room -= size
    return sorted(kept)
