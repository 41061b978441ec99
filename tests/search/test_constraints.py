"""`options.constraints`."""

import itertools
import random
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest

from support.playing import planned
from support.search import grid
from trialfleet_core.errors import BadInput
from trialfleet_core.space.space import Space

PERCENT = {"min": 0, "max": 100}
ABC = dict.fromkeys("abc", PERCENT)


def ingredients(count, values=PERCENT):
    return {f"x{number}": values for number in range(count)}


def printed_sum(option):
    return sum(Decimal(repr(value)) for value in option.params.values())


def drawn(space, count=100):
    """A sample, and what a worker draws near it."""
    sample, stored = space.sample(count, 1), Space.decode(space.encode(), space.drawing)
    return sample, list(stored.draw(count, 2, sample[:3], [one.id for one in sample]))


@pytest.mark.parametrize(
    "parameters",
    [
        ABC,
        ingredients(30),
        ingredients(12, PERCENT | {"step": 2.5}),
        ingredients(5, [0, 5, 10, 20, 50]) | {"rest": PERCENT | {"step": 10}},
        {"a": PERCENT | {"step": 5}, "b": PERCENT | {"integer": True}, "c": [1, 3, 7], "d": PERCENT},
        {"a": {"min": 0.001, "max": 10, "log": True}, "b": PERCENT, "c": 2.5},
    ],
)
def test_ingredients_sum_to_100_exactly_as_printed(parameters):
    space = grid(parameters, constraints=[" + ".join(parameters) + " == 100"])
    sample, near = drawn(space)
    assert len({one.id for one in sample + near}) == 200
    assert set(map(printed_sum, sample + near)) == {100}
    assert all(grid(parameters).contains(sample + near))


@pytest.mark.parametrize(("relation", "parts"), [("== 0.01", 10), ("<= 0.01", 11)])
def test_a_tiny_region_is_sampled_evenly(relation, parts):
    parameters = ingredients(10)
    sample = grid(parameters, constraints=[" + ".join(parameters) + relation]).sample(500, 1)
    shares = np.array([list(one.params.values()) for one in sample]) / 0.01
    assert max(map(printed_sum, sample)) <= Decimal("0.01")
    # Each share of a uniform point of a simplex has the distribution Beta(1, parts - 1).
    assert shares.mean(axis=0) == pytest.approx(1 / parts, rel=0.2)
    assert shares.std() == pytest.approx(((parts - 1) / (parts + 1)) ** 0.5 / parts, rel=0.15)


def test_variations_stay_close_to_the_best_option():
    space = grid(parameters := ingredients(8), constraints=[" + ".join(parameters) + " == 100"])
    [best] = space.sample(1, 1)
    near = space.draw(200, 1, [best], [best.id])
    distances = [max(abs(one.params[name] - best.params[name]) for name in parameters) for one in near]
    assert sum(distance < 3 for distance in distances) > 15


def test_a_mixture_with_many_narrow_limits_on_its_properties_is_found():
    rng, parameters = random.Random(1), ingredients(20)
    known = np.array([rng.random() ** 3 for _ in parameters])
    weights = np.array([[rng.randint(0, 50) for _ in parameters] for _ in range(6)])
    levels = weights @ known * 100 / known.sum()
    rules = [
        f"{level * 0.97} <= {' + '.join(map('{} * {}'.format, row, parameters))} <= {level * 1.03}"
        for row, level in zip(weights, levels, strict=True)
    ]
    sample = grid(parameters, constraints=[" + ".join(parameters) + " == 100", *rules]).sample(20, 1)
    mixtures = np.array([[one.params[name] for name in parameters] for one in sample])
    assert len(sample) == 20
    assert np.abs(mixtures @ weights.T / levels - 1).max() <= 0.03 + 1e-9


@pytest.mark.parametrize("seed", range(6))
def test_a_finite_space_has_exactly_the_options_that_brute_force_finds(seed):
    rng = random.Random(seed)
    every = [dict(zip("abcd", values, strict=True)) for values in itertools.product(range(-2, 4), repeat=4)]
    inside, rules, kept = rng.choice(every), [], every
    for relation in rng.choices(["==", "<=", ">"], k=rng.randint(1, 3)):
        weights = {name: rng.choice([-3, -1, 1, 2]) for name in rng.sample("abcd", rng.randint(1, 4))}

        def total(params, weights=weights):
            return sum(weight * params[name] for name, weight in weights.items())

        bound = total(inside) - (relation == ">")
        holds = {"==": bound.__eq__, "<=": bound.__ge__, ">": bound.__lt__}[relation]
        rules.append(f"{' + '.join(f'{w} * {name}' for name, w in weights.items())} {relation} {bound}")
        kept = [one for one in kept if holds(total(one))]
    for values in (list(range(-2, 4)), {"min": -2, "max": 3, "integer": True}):
        found = grid(dict.fromkeys("abcd", values), constraints=rules).sample(2000, seed)
        assert sorted(tuple(one.params.values()) for one in found) == [tuple(one.values()) for one in kept]
    wide = grid(dict.fromkeys("abcd", values) | {"free": PERCENT}, constraints=rules).sample(30, seed)
    assert len(wide) == 30
    assert all({name: one.params[name] for name in "abcd"} in kept for one in wide)


def test_a_grid_too_large_to_list_is_listed_if_its_constraints_leave_few_options():
    parameters = ingredients(6, [tenths / 10 for tenths in range(11)])
    assert len(grid(parameters, constraints=[" + ".join(parameters) + " == 1"]).listed) == 3003


def test_an_inactive_parameter_counts_as_zero_and_a_rule_with_no_active_one_holds():
    extra = {"min": 10, "max": 100, "log": True, "when": {"additive": True}}
    parameters = {"a": PERCENT, "additive": [True, False], "b": extra, "c": extra}
    space = grid(parameters, constraints=["a + b + c == 100", "b + c >= 60"], exclude=[{"b": {"min": 70}}])
    sample, near = drawn(space)
    assert [one.params for one in sample + near if not one.params["additive"]] == [
        {"a": 100, "additive": False}
    ]
    for params in (one.params for one in sample + near if one.params["additive"]):
        assert params["a"] + params["b"] + params["c"] == pytest.approx(100)
        assert params["a"] <= 40
        assert params["b"] < 70


def test_a_condition_may_depend_on_a_constrained_parameter():
    space = grid(
        ABC | {"c": {"min": 1, "max": 9, "when": {"a": {"min": 60}}}}, constraints="a + b + c == 100"
    )
    sample, near = drawn(space)
    assert set(map(printed_sum, sample + near)) == {100}
    assert Counter(("c" in one.params, one.params["a"] >= 60) for one in sample + near).keys() == {
        (True, True),
        (False, False),
    }


def test_rules_that_mean_the_same_give_the_same_space():
    parameters = {"Flow rate": PERCENT, "a-b": PERCENT, "2": PERCENT}
    rules = [
        "2 * flow  rate - a-b + `2` <= 12",
        "-(a-b - `2`) / 2 + Flow rate * 1e0 ≤ 6.0",
        "12 >= `2`+2*`flow rate`-a-b",
    ]
    assert len({grid(parameters, constraints=[rule]).encode() for rule in rules}) == 1


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["a <= 5", "a * b <= 1"], r'rule 2 \("a \* b <= 1"\) is not linear: it multiplies'),
        (["a / b <= 1"], "not linear: it divides by a parameter"),
        (["a ** 2 <= 1"], "not linear: it has a power"),
        (["__import__('os').getpid() <= a"], "not linear: it calls __import__"),
        (["a + d <= 1"], 'names "d", which is not a parameter'),
        (["a + mode <= 1"], 'names "mode", whose value "x" is not a number'),
        (["a + b"], "ends where it needs"),
        (["2a <= 1"], "has a parameter where it needs"),
        (["a != 1"], 'has "!=" where'),
        (["a <= 1 and b <= 1"], "write each comparison as a rule"),
        (["a / 0 <= 1"], "divides by zero"),
        (["a - a <= 1"], "depends on no parameter"),
        (["a <= 1e999"], "too large"),
        (["(" * 99 + "a <= 1"], "nested more than 50"),
        (["a + b + c == 301"], r"no option meets rule 1 \(.*\); loosen"),
        (["a < b", "b <= a"], "no option meets rule 2 .* together with rule 1"),
        (["c <= 50", "a + b >= 150", "a + b + c == 100"], r"rule 3 .* together with rule 2 \([^)]*\); "),
        (["tens + 20 * n == 105"], "no option meets rule 1"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rules, message):
    others = {"mode": ["x", "y"], "tens": PERCENT | {"step": 10}, "n": PERCENT | {"integer": True}}
    with pytest.raises(BadInput, match=message):
        grid(ABC | others, constraints=rules)


def test_options_from_a_file_are_filtered_and_a_blank_counts_as_zero(tmp_path):
    (tmp_path / "mixes.csv").write_text("a,b,c\n0.1,0.2,\n0.1,0.1,0.1\n0.2,0.2,0\n")
    options = {"file": "mixes.csv", "constraints": ["a + b + c == 0.3"]}
    listed = planned(tmp_path, options=options, design={"sample": 1}).space.listed
    assert sorted(one.params["b"] for one in listed) == [0.1, 0.2]
    with pytest.raises(BadInput, match="no option that exclude allows meets rule 1"):
        planned(tmp_path, options=options | {"exclude": [{"a": 0.1}]})


def test_a_first_option_that_breaks_a_rule_is_refused_but_a_baseline_may():
    options, design = {"grid": ABC, "constraints": ["a + b + c == 100"]}, {"kind": "async"}
    planned(options=options | {"baseline": {"a": 1, "b": 1, "c": 1}})
    planned(options=options, design=design | {"first": [{"a": 33.3, "b": 33.3, "c": 33.4}]})
    with pytest.raises(BadInput, match=r"breaks \[options\] constraints, rule 1"):
        planned(options=options, design=design | {"first": [{"a": 33.3, "b": 33.3, "c": 33.3}]})


def test_a_refusal_does_not_claim_that_a_region_is_empty_if_its_solutions_may_only_be_rare():
    wide = {name: {"min": 0, "max": 1000, "integer": True} for name in "abc"}
    with pytest.raises(BadInput, match="or too few do to find one"):
        grid(wide, constraints=["2 * a + 4 * b + 6 * c == 1001"])
