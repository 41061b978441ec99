"""The best of the earlier results in a run's `[memory]`."""

from collections.abc import Sequence

from trialfleet_core.designs.findings import shown
from trialfleet_core.digests import Json
from trialfleet_core.protocol.evaluations import average
from trialfleet_core.protocol.outcomes import Observation
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Metric


def best_of_memory(space: Space, earlier: Sequence[Observation], metrics: Sequence[Metric]) -> Json | None:
    """The option with the best mean within the limits, of its `n` successful rows."""
    rows: dict[str, list[Observation]] = {}
    for one in earlier:
        if one.outcome.status == "ok":
            rows.setdefault(one.option.id, []).append(one)
    means = [(own, average([one.outcome for one in own], metrics)) for _, own in sorted(rows.items())]
    if not (feasible := [pair for pair in means if pair[1].feasible(metrics)]):
        return None
    own, mean = max(feasible, key=lambda pair: pair[1].standing(metrics))
    return shown(own[0].option, mean) | {"n": len(own), "in_space": space.contains([own[0].option])[0]}
