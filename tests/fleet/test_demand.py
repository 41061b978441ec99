"""The slots that runs want on each queue."""

from dataclasses import replace
from urllib.request import urlopen

from support.servers import free_port, wait_for
from trialfleet.fleet.demand import slots_wanted


def wanted(fleet):
    queues = fleet.call("status", "--json").json["queues"]
    return {name: queue["wanted"] for name, queue in queues.items() if queue["wanted"]}


def submit(fleet, queue, design, budget=None, **keys):
    evaluator = fleet.program(queue=queue, **keys)
    return fleet.call("submit", fleet.study(name=queue, design=design, evaluator=evaluator, budget=budget))


def test_demand_is_what_runs_could_keep_busy_also_while_they_are_parked(fleet):
    rounds, search = {"sample": 37, "rounds": 0}, {"kind": "async", "sample": 3, "evaluations": 20}
    submit(fleet, "all", rounds)
    submit(fleet, "capped", rounds, concurrency=7)
    submit(fleet, "poor", rounds, {"evaluations": 9})
    submit(fleet, "sample", search)
    submit(fleet, "parallel", search | {"parallel": 12})
    submit(fleet, "short", search | {"parallel": 50})
    assert wanted(fleet) == {}

    coordinator = fleet.start("coordinator", "--metrics-port", port := free_port())
    expected = {"all": 37, "capped": 7, "poor": 9, "sample": 3, "parallel": 12, "short": 20}
    wait_for(lambda: coordinator.err.count("waits for a worker") >= len(expected), "every run to be parked")
    assert wanted(fleet) == {f"evaluate.{name}": slots for name, slots in expected.items()}
    with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    assert 'trialfleet_slots_wanted{queue="evaluate.all"} 37.0' in lines
    assert 'trialfleet_slots_wanted{queue="forecast"} 0.0' in lines

    row = fleet.row("all")
    assert slots_wanted([row, row])["evaluate.all"] == 74
    assert slots_wanted([replace(row, held_until=row.held_until - 3600)])["evaluate.all"] == 0
    fleet.call("cancel", "all")
    assert "evaluate.all" not in wanted(fleet)


def test_a_search_wants_no_more_for_having_more_and_no_slot_that_it_cannot_pick_for(fleet):
    fleet.shut_gate(after=0)
    fleet.start("coordinator")
    submit(fleet, "gpu", {"kind": "async", "sample": 2, "evaluations": 20})
    fleet.worker("--pool", "evaluate", "--queue", "gpu", slots=3)
    wait_for(lambda: len(fleet.starts()) == 2 and "forecast" in wanted(fleet))
    assert wanted(fleet)["evaluate.gpu"] == 2
    fleet.open_gate()
    wait_for(lambda: wanted(fleet).keys() == {"forecast"}, "only a forecast to be wanted")
