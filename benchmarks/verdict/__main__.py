"""Prints the tables of docs/false-findings.md, and fails if a rate of false `helps` is above 5%."""

import argparse
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace

from support.false_findings import (
    REAL_EFFECT,
    SCENARIOS,
    WITH_GP,
    WITH_PRUNING,
    Counts,
    Scenario,
    count_findings,
)
from support.planted_biases import PLANTED

SLOTS = (1, 8, 64)
LIMIT = 0.05


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.verdict", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="searches for each scripted cell")
    parser.add_argument("--gp-seeds", type=int, default=20, help="searches for each cell with gp")
    parser.add_argument("--planted-seeds", type=int, default=100, help="searches for each planted bias")
    parser.add_argument("--only-pruning", action="store_true", help="only the tables with pruning")
    given = parser.parse_args()
    if min(given.seeds, given.gp_seeds, given.planted_seeds) < 1:
        parser.error("each cell needs at least 1 seed")
    return given


def cell(counts: Counts) -> str:
    helps, placebo, neutral = (
        100 * n / counts.searches for n in (counts.helps, counts.placebo, counts.neutral)
    )
    return f"{helps:.1f} ({placebo:.1f}, {neutral:.1f})"


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(caption: str, columns: Iterable[str]) -> None:
    print(f"\n{caption}\n")
    row(*(names := list(columns)))
    row(*["---"] * len(names))


def scripted(caption: str, scenarios: Mapping[str, Scenario], seeds: int) -> list[Counts]:
    measured = []
    heading(
        f"{caption}, {seeds} searches a cell.", ["scenario", *(f"{n} slot{'s' * (n > 1)}" for n in SLOTS)]
    )
    for name, scenario in scenarios.items():
        measured += (cells := [count_findings(scenario, slots, range(seeds)) for slots in SLOTS])
        row(name, *map(cell, cells))
    return measured


def with_gp(seeds: int, prunes: bool) -> list[Counts]:
    measured = []
    heading(f"The same with `gp`, {seeds} searches a cell.", ["scenario", "8 slots"])
    for name, scenario in WITH_GP.items():
        measured.append(counts := count_findings(replace(scenario, prunes=prunes), 8, range(seeds)))
        row(name, cell(counts))
    return measured


def with_pruning(given: argparse.Namespace) -> list[Counts]:
    measured = scripted("With pruning", WITH_PRUNING, given.seeds)
    share = sum(counts.pruned for counts in measured) / sum(counts.evaluations for counts in measured)
    real = count_findings(replace(REAL_EFFECT, prunes=True), 8, range(given.planted_seeds))
    print(f"\n{share:.0%} of the evaluations were pruned. With a real effect, on 8 slots: {cell(real)}.")
    return measured + with_gp(given.gp_seeds, prunes=True)


def without_pruning(given: argparse.Namespace) -> list[Counts]:
    measured = scripted("Without pruning", SCENARIOS, given.seeds)
    measured += with_gp(given.gp_seeds, prunes=False)
    heading(
        f"With a bias or a real effect, {given.planted_seeds} searches a cell.", ["planted", "slots", "rate"]
    )
    for name, (patch, scenario, slots) in PLANTED.items():
        with patch():
            row(name, slots, cell(count_findings(scenario, slots, range(given.planted_seeds))))
    row("no bias, and a real effect", 8, cell(count_findings(REAL_EFFECT, 8, range(given.planted_seeds))))
    return measured


def main() -> None:
    given = parse()
    print("Percentage of searches with `helps` at any look (placebo beaten, neutral beaten).")
    measured = ([] if given.only_pruning else without_pruning(given)) + with_pruning(given)
    if any(counts.helps > LIMIT * counts.searches for counts in measured):
        sys.exit(f"A rate of false `helps` is above {LIMIT:.0%}.")


main()
