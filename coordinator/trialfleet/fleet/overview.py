"""What a broker knows of its fleet: coordinators, workers and queues."""

from collections.abc import Sequence
from dataclasses import asdict

from trialfleet.fleet.demand import slots_wanted
from trialfleet.ledger.records import RunRow
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.digests import Json
from trialfleet_core.protocol.tasks import POOLS


def fleet_overview(broker: RedisBroker, rows: Sequence[RunRow]) -> Json:
    """The fields of `status --json`. It lists the queues of unfinished runs even if nobody serves them."""
    members, problems = broker.members(), sorted(broker.problems(), key=str)
    wanted = slots_wanted(rows)
    named = set(wanted).union(*(one.queues for one in members), *(one.queues for one in problems))
    slots = {
        name: sum(member.slots for member in members if name in member.queues)
        for name in (*POOLS, *sorted(named))
    }
    return {
        "broker": broker.name,
        "coordinators": [member.name for member in members if not member.queues],
        "workers": [asdict(member) for member in sorted(members, key=lambda m: m.name) if member.queues],
        "worker_problems": [asdict(problem) for problem in problems],
        "queues": {
            name: {"depth": broker.depth(name), "slots": slots[name], "wanted": wanted[name]}
            for name in slots
        },
    }
