"""`options.same_in_batch`."""

import csv
import io
import random
from collections import Counter, defaultdict

import pytest

from support.playing import ok, planned, play
from trialfleet_core.designs.asynchronous.decision import decide
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.evidence import EvidenceLog
from trialfleet_core.protocol.guidance import Guidance
from trialfleet_core.protocol.jobs import Jobs
from trialfleet_core.protocol.views import CompactView, Taken

PLATE = {"grid": {"celsius": [20, 40, 60, 80], "x": list(range(20))}, "same_in_batch": ["Celsius"]}
PERCENT = {"min": 0, "max": 100}


def temperatures(lines, *keys):
    groups = defaultdict(list)
    for line in lines:
        groups[*(line[key] for key in keys)].append(line["params"]["celsius"])
    return list(groups.values())


def write_table(desk):
    rows = (f"{celsius},{x},{x - abs(celsius - 60)}" for celsius in (20, 40, 60, 80) for x in range(20))
    desk.write("table.csv", "\n".join(["celsius,x,score", *rows]))


def test_in_rounds_the_sample_and_each_arms_batch_have_one_value(desk):
    write_table(desk)
    run = desk.run(options=PLATE, design={"sample": 6, "batch": 6, "rounds": 3})["run"]
    batches = temperatures(desk.export(run), "round", "arm")
    assert [(len(batch), len(set(batch))) for batch in batches] == [(6, 1)] * 10
    assert len({batch[0] for batch in batches}) > 1
    desk.call("verify", run, "--recompute")


def test_an_async_decision_has_one_value_even_with_a_comparison_and_no_option_is_missed(desk):
    write_table(desk)
    summary = desk.run(options=PLATE, design={"kind": "async", "sample": 6, "parallel": 6, "controls": 12})
    lines = desk.export(summary["run"])
    assert {len(set(batch)) for batch in temperatures(lines, "round")} == {1}
    assert (len(lines), summary["stopped_by"]) == (80, "options")
    assert any(line["comparison"] for line in lines)
    assert max(map(len, temperatures(lines, "round"))) == 6
    desk.call("verify", summary["run"], "--recompute")


def test_a_constrained_range_can_be_shared():
    mixture = dict.fromkeys(["a", "b", "celsius"], PERCENT)
    options = {"grid": mixture, "constraints": ["a + b + celsius == 100"], "same_in_batch": ["celsius"]}
    found = planned(options=options, design={"arms": ["memory"], "batch": 4, "candidates": 30})
    played = play(found.plan, found.blobs, evaluate=lambda task: ok(task.args["params"]["a"]))
    for output in played.outputs("sample") + played.outputs("allocate"):
        picks = [pick["params"] for pick in output["picks"]]
        assert [sum(one.values()) for one in picks] == pytest.approx([100] * 4)
        assert len({one["celsius"] for one in picks}) == 1


def test_each_arm_is_as_likely_to_set_the_value_of_a_comparison():

    found = planned(options=PLATE, design={"kind": "async"})
    plan, guidance = found.plan, Guidance(Jobs(found.plan, {}), 0, 1, lambda phase: 1)
    memory, *controls = (
        CompactView(plan, arm, EvidenceLog(plan), Taken(found.space), 1, 3) for arm in plan.arms
    )
    leaders = Counter(
        next(decide(guidance, memory, controls, 5, secret, plan.same_in_batch))[0].arm
        for secret in range(300)
    )
    assert [leaders[arm.name] for arm in plan.arms] == pytest.approx([100] * 3, abs=25)


def test_every_sheet_of_a_lab_has_one_value(desk):
    design = {"kind": "async", "sample": 6, "parallel": 4, "evaluations": 16, "controls": 6}
    run = desk.run(options=PLATE, design=design, evaluator={"kind": "manual"}, code=None)["run"]
    sheets, rng = [], random.Random(1)
    for _ in range(4):
        rows = list(csv.DictReader(io.StringIO(desk.call("ask", run).out)))
        sheets.append([row["celsius"] for row in rows])
        desk.write("told.csv", "\n".join(["id,score", *(f"{row['id']},{rng.random()}" for row in rows)]))
        desk.call("tell", run, "told.csv", code=None)
    assert [(len(sheet), len(set(sheet))) for sheet in sheets] == [(4, 1)] * 4
    assert len({sheet[0] for sheet in sheets}) > 1


@pytest.mark.parametrize(
    ("names", "message"), [(["celcius"], 'did you mean "celsius"'), (["celsius", "x"], "only one option")]
)
def test_a_batch_cannot_share_an_unknown_parameter_or_all_of_them(names, message):
    with pytest.raises(BadInput, match=message):
        planned(options=PLATE | {"same_in_batch": names})
