"""Prints the tables of docs/search-quality.md."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks.search.asynchronous import TIMES, AsyncComparisons
from benchmarks.search.comparisons import Comparisons, Rows
from benchmarks.search.problems import GOALS

CAPTIONS = {
    "regret": "Regret after 50 evaluations. Not like for like: Optuna's repeated or absent suggestions "
    "go to the nearest unmeasured row, and its CPU time is in memory, with no start-up and no ledger.",
    "coverage": "Percentage of outcomes inside p10 to p90.",
    "spaces": "Regret after 50 evaluations. Pairs of figures are for versions 1 and 2 of `gp`.",
    "versions": "Versions 1 and 2 of `gp` on the tables, with no ledger.",
    "arylation": "direct_arylation, 5 sampled and 9 batches of 5.",
    "ranges": "Best value found less the optimum, after 100 evaluations.",
    "hypervolume": "Percentage of the whole table's hypervolume, after 50 evaluations.",
    "time": "Regret on the lcbench tasks with 8 slots. The unit of time is the mean training.",
    "epochs": "Regret on the lcbench tasks with 1 slot, after the epochs of so many whole trainings.",
    "helps": "Searches that say `helps` within 100 evaluations, and their mean control evaluations.",
    "starter": "Searches of the starter study that say `helps`, and their mean control evaluations.",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=os.environ.get("SHARED_DATA"), help="holds tables/, yahpo/"
    )
    parser.add_argument("--seeds", type=int, default=60, help="searches for each figure")
    parser.add_argument("--async-seeds", type=int, default=10, help="the same for `time`, `epochs`, `helps`")
    parser.add_argument("--timings", type=int, default=100, help="the same for `starter`")
    parser.add_argument("--until", type=int, choices=TIMES[1:], default=TIMES[-1], help="where `time` stops")
    parser.add_argument("--searches", nargs="+", default=[""], help="regular expressions for rows of `time`")
    parser.add_argument(
        "--syne-tune-seeds", type=int, default=0, help="syne_tune_peer.py says how to install it"
    )
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=CAPTIONS, default=list(CAPTIONS))
    parser.add_argument("--tables", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--baybe", metavar="PYTHON", help="the interpreter of an environment that has BayBE")
    parser.add_argument("--baybe-seeds", type=int, default=10)
    given = parser.parse_args()
    for folder, parts in (
        ("tables", set(CAPTIONS) - {"ranges", "time", "epochs", "starter"}),
        ("yahpo", {"spaces", "time", "epochs", "helps"}),
    ):
        if parts.intersection(given.only) and not (given.data and (given.data / folder).is_dir()):
            parser.error(f"give --data, or SHARED_DATA, the folder that holds {folder}/")
    if min(given.seeds, given.async_seeds, given.timings, given.baybe_seeds) < 2:
        parser.error("a standard error needs at least 2 seeds")
    return given


def show(caption: str, rows: Rows) -> None:
    heading = next(rows)
    print(f"{caption}\n\n| {' | '.join(heading)} |\n|{' --- |' * len(heading)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    given = parse()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    async_seeds = range(seeds.start, seeds.start + given.async_seeds)
    print(
        f"Means of {len(seeds)} searches, or {len(async_seeds)} of the async design, "
        f"from seed {seeds.start}, ± one standard error.\n"
    )
    asynchronous = AsyncComparisons(
        given.data,
        async_seeds,
        given.tables,
        given.timings,
        given.until,
        given.searches,
        given.syne_tune_seeds,
    )
    with tempfile.TemporaryDirectory() as scratch:
        comparisons = Comparisons(given.data, Path(scratch), seeds, given.tables)
        for name in given.only:
            show(CAPTIONS[name], getattr(comparisons if hasattr(comparisons, name) else asynchronous, name)())
        if given.baybe:
            caption = f"Regret after 50 evaluations. BayBE has {given.baybe_seeds} seeds and no ledger."
            show(caption, comparisons.baybe(given.baybe, given.baybe_seeds))


main()
