"""One search by BayBE with its defaults. It needs PyTorch, so it runs in an environment of its own.

python -m benchmarks.search.baybe_peer DATA TABLE SEED    prints the rows and CPU seconds as JSON
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
import torch
from baybe import Campaign, active_settings
from baybe.parameters import CategoricalParameter, NumericalDiscreteParameter
from baybe.searchspace import SearchSpace
from baybe.targets import NumericalTarget
from benchmarks.search.problems import BATCH, Table


def search_table(table: Table, seed: int) -> list[int]:
    active_settings.random_seed = seed
    parameters = [
        (CategoricalParameter if isinstance(levels[0], str) else NumericalDiscreteParameter)(name, levels)
        for name, levels in table.levels.items()
    ]
    space = SearchSpace.from_dataframe(pd.DataFrame(list(table.rows), columns=[*table.levels]), parameters)
    campaign = Campaign(
        space, NumericalTarget("gain").to_objective(), allow_recommending_already_measured=False
    )
    rows: list[int] = []
    for size in [10, *[BATCH] * 8]:
        picks = campaign.recommend(size)
        rows += map(table.row, picks.to_dict("records"))
        campaign.add_measurements(picks.assign(gain=table.gains[rows[-size:], 0]))
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    given, start = Table.read(Path(sys.argv[1]), sys.argv[2]), time.process_time()
    found = search_table(given, int(sys.argv[3]))
    print(json.dumps({"rows": found, "cpu_seconds": time.process_time() - start}))
