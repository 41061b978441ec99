"""Print the tables of docs/performance.md: all of them, or those that are named."""

import argparse

from benchmarks.overhead import (
    busy,
    dashboard,
    footprint,
    growth,
    large_fleets,
    long_runs,
    scaling,
    throughput,
)
from benchmarks.overhead.rig import rig

TABLES = (
    *(growth.arylation, throughput.throughput, throughput.alone, growth.options, growth.length),
    *(long_runs.one_pick, long_runs.many_picks, long_runs.storage),
    *(busy.busy, busy.busy_shared, busy.busy_embedded),
    *(large_fleets.slots_256, large_fleets.slots_1000, large_fleets.runs_1000),
    *(dashboard.dashboard, footprint.install, footprint.start),
    *(scaling.slots, scaling.fairness, scaling.many_runs, scaling.pinned, scaling.waiting),
)
BY_NAME = {table.__name__: table for table in TABLES}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BY_NAME))
names = parser.parse_args().names or list(BY_NAME)
if unknown := set(names) - set(BY_NAME):
    parser.error(f"there is no table {min(unknown)}")
with rig() as servers:
    for name in names:
        BY_NAME[name](servers)
