"""Parameters with a `when` condition, and lists as choices."""

import pytest

from support.playing import planned
from support.search import grid, search
from trialfleet_core.errors import BadInput
from trialfleet_core.protocol.evidence import read_evidence
from trialfleet_core.space.options import Option
from trialfleet_core.space.space import Space

LISTS = {
    "optimiser": ["adam", "sgd"],
    "momentum": {"values": [0, 0.5, 0.9], "when": {"optimiser": "sgd"}},
    "nesterov": {"values": [True, False], "when": {"Momentum": {"min": 0.5}}},
    "layers": [[64], [64, 64], [128, 64]],
}
RANGES = LISTS | {"momentum": {"min": 0, "max": 1, "when": {"optimiser": "sgd"}}}


@pytest.mark.parametrize("parameters", [LISTS, RANGES])
def test_an_option_has_exactly_its_active_parameters(parameters):
    space = grid(parameters)
    space = Space.decode(space.encode(), space.drawing)
    sample = space.sample(60, 1)
    options = sample + ([] if space.listed else list(space.draw(60, 1, sample[:8], ())))
    assert {len(one.params) for one in options} == {2, 3, 4}
    assert all(space.contains(options))
    for one in options:
        assert ("momentum" in one.params) == (one.params["optimiser"] == "sgd")
        assert ("nesterov" in one.params) == (one.params.get("momentum", 0) >= 0.5)
        assert one == Option.of(one.params) == space.option(one.params, "")


def test_combinations_that_differ_only_in_inactive_parameters_are_one_option():
    assert grid(LISTS).size == 3 * (1 + 1 + 2 + 2)


def test_none_is_a_value_of_an_active_parameter():
    space = grid({"model": ["tree", "line"], "depth": {"values": [None, 3], "when": {"model": "tree"}}})
    assert sorted((one.params for one in space.listed), key=str) == [
        {"depth": 3, "model": "tree"},
        {"depth": None, "model": "tree"},
        {"model": "line"},
    ]


def test_exclude_never_matches_an_inactive_parameter_and_takes_a_list_that_is_a_value_whole():
    space = grid(LISTS, exclude=[{"momentum": {"max": 1}}, {"layers": [64, 64]}])
    assert sorted(one.params["layers"] for one in space.listed) == [[64], [128, 64]]
    assert grid(LISTS, exclude=[{"layers": [[64], [64.0, 64]]}]).size == 6


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (
            {"a": {"values": [1, 2], "when": {"b": 1}}, "b": {"values": [1, 2], "when": {"a": 1}}},
            r"grid\..\.when is part of a cycle of conditions: ., which depends on ., which",
        ),
        ({"a": {"values": [1, 2], "when": {"a": 1}}}, "cycle"),
        ({"a": ["sgd"], "b": {"values": [1], "when": {"a": "sdg"}}}, r'grid.b.when: a is never "sdg"'),
        ({"a": [1], "b": {"values": [1], "when": {"c": 1}}}, 'names "c", which is not a parameter'),
        ({"a": [1], "b": {"values": [1], "when": {"a": {"min": 2}}}}, "b is never active"),
        ({"a": [1], "b": {"values": [1], "when": "a == 1"}}, "should be a table"),
        ({"a": [1], "b": {"when": {"a": 1}}}, 'needs "values"'),
        ({"a": [1], "b": {"min": 0, "max": 1, "wehn": {"a": 1}}}, 'did you mean "when"'),
        ({"a": [[1], [1.0]]}, "twice"),
    ],
)
def test_a_bad_condition_or_list_is_refused(parameters, message):
    with pytest.raises(BadInput, match=message):
        grid(parameters)


def test_a_given_option_must_have_exactly_its_active_parameters():
    space, adam = grid(RANGES), {"optimiser": "adam", "layers": [64]}
    with pytest.raises(BadInput, match='"momentum", which is active only when optimiser is "sgd"'):
        space.option(adam | {"momentum": 0.1}, "first")
    with pytest.raises(BadInput, match='needs a value for "momentum"'):
        space.option(adam | {"optimiser": "sgd"}, "first")
    assert space.option(adam | {"momentum": 0.1}, "", strict=False).params == adam


def test_the_search_finds_the_best_branch_and_list():
    def score(optimiser, layers, momentum=0.3, nesterov=False):
        return len(layers) + layers[0] / 128 + nesterov - 4 * (momentum - 0.8) ** 2

    best = max(search(grid(RANGES), score, rounds=3), key=lambda one: one.outcome.metrics["score"]).option
    assert best.params == {
        "layers": [128, 64],
        "optimiser": "sgd",
        "momentum": pytest.approx(0.8, abs=0.1),
        "nesterov": True,
    }


def test_a_table_is_read_with_lists_and_whatever_its_inactive_cells_hold(tmp_path):
    rows = ['adam,n/a,,"[64, 64]",1', 'adam,0.9,true,"(64,)",2', 'sgd,0.5,true,"[128,64]",3', "sgd,0,,[8],4"]
    (tmp_path / "old.csv").write_text("\n".join(["optimiser,momentum,nesterov,layers,score", *rows]))
    found = planned(tmp_path, options={"grid": RANGES}, memory={"file": "old.csv"})
    earlier = sorted(
        read_evidence(found.blobs[found.plan.earlier_results]), key=lambda one: one.outcome.metrics["score"]
    )
    assert [one.option for one in earlier] == [
        Option.of({"optimiser": "adam", "layers": [64, 64]}),
        Option.of({"optimiser": "adam", "layers": [64]}),
        Option.of({"optimiser": "sgd", "momentum": 0.5, "nesterov": True, "layers": [128, 64]}),
        Option.of({"optimiser": "sgd", "momentum": 0, "layers": [8]}),
    ]


def test_outcomes_are_inherited_when_conditions_and_constraints_are_added(desk):
    desk.write("train.py", "def loss(optimiser, layers, momentum=0):\n    return sum(layers) - momentum\n")
    study = {"evaluator": {"kind": "python", "function": "train:loss"}, "metrics": {"loss": "min"}}
    design = {"kind": "async", "sample": 9}
    desk.run(options={"grid": {"optimiser": "adam", "layers": [[8], [4, 2]]}}, design=design, **study)
    parameters = {"optimiser": ["adam", "sgd"], "layers": [[8], [4, 2]], "momentum": LISTS["momentum"]}
    summary = desk.run(
        options={"grid": parameters, "constraints": "0 < momentum < 0.9"}, design=design, **study
    )
    assert (summary["evaluations"], summary["evaluations_inherited"]) == (4, 2)
    assert summary["best"]["params"] == {"optimiser": "sgd", "layers": [4, 2], "momentum": 0.5}
    assert '"[4, 2]",adam,,ok' in desk.call("export", summary["run"]).out
    desk.call("verify", summary["run"], "--recompute")
    desk.study(options={"grid": parameters | {"momentum": [0, 0.5]}}, design=design, **study)
    assert '"momentum" is active where it was not' in desk.call("check", "study.toml", code=None).err


def test_plenty_of_earlier_results_take_the_place_of_the_sample(desk):
    rows = (f'{"sgd" if n else "adam"},{n / 100},"[64]",{n}' for n in range(12))
    desk.write("old.csv", "\n".join(["optimiser,momentum,layers,score", *rows]))
    design = {"kind": "async", "evaluations": 2, "parallel": 2}
    tables = {"options": {"grid": RANGES}, "memory": {"file": "old.csv"}, "evaluator": {"kind": "manual"}}
    run = desk.run(design=design, code=None, **tables)["run"]
    with desk.history(run) as history:
        assert [pick.arm for pick in history.picks] == ["memory", "memory"]
