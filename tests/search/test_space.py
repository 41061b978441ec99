import datetime
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.search import grid
from trialfleet_core.digests import digest
from trialfleet_core.errors import BadInput
from trialfleet_core.space.axes import round_each
from trialfleet_core.space.options import Option, option_id
from trialfleet_core.space.space import Space
from trialfleet_core.study.spec import Options
from trialfleet_core.versions import RULES

UNIT = {"min": 0, "max": 1}
MIXED = {
    "rate": {"min": 1e-5, "max": 0.1, "log": True},
    "depth": {"min": 1, "max": 64, "integer": True, "log": True},
    "share": {"min": 0, "max": 1, "step": 0.1},
    "shift": {"min": -5, "max": 10},
    "mode": ["fast", "best"],
    "threads": 4,
}


def values(options, name):
    return [option.params[name] for option in options]


def test_a_grid_of_lists_is_listed_and_a_single_value_is_a_constant():
    space = grid({"level": [9, 1, 5], "mode": ["fast", 2, True], "name": "x"})
    assert space.size == len(space.listed) == 9
    assert [(column.kind, column.levels) for column in space.columns] == [
        ("number", (1, 5, 9)),
        ("category", (True, 2, "fast")),
        ("category", ("x",)),
    ]


def test_the_order_in_which_a_grid_is_written_does_not_matter():
    one = grid({"a": [1, 2], "b": UNIT}, exclude=[{"a": [1, 2], "b": {"max": 0.5}}])
    other = grid({"b": UNIT, "a": [2, 1]}, exclude=[{"B": {"max": 0.5}, "a": [2, 1]}])
    assert one.encode() == other.encode()


def test_a_hundred_thousand_options_are_listed_and_half_of_them_can_be_sampled():
    space = grid({name: list(range(10)) for name in "abcde"})
    assert len(space.listed) == 100_000
    assert len({option.id for option in space.sample(50_000, 1)}) == 50_000


def test_ranges_and_huge_grids_are_never_listed():
    huge = grid({name: list(range(10)) for name in "abcdefghijklmnopqrstuvwxyz"})
    few = grid({"n": {"min": 1, "max": 5, "integer": True}})
    assert [(space.listed, space.size) for space in (huge, few, grid(MIXED))] == [
        (None, 10**26),
        (None, 5),
        (None, None),
    ]
    assert len(huge.draw(50, 1, huge.sample(5, 1), [])) == 50


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "has 0 parameters"),
        ({f"p{index}": 1 for index in range(1001)}, "1 to 1,000"),
        ({" ": [1]}, "blank name"),
        ({"Rate": [1], "rate ": [2]}, "differ only in case"),
        ({"a": []}, "grid.a has 0 values"),
        ({"a": [1, 1.0]}, "1.0 twice"),
        ({"a": [[1, {"b": 2}]]}, "must be a string, a finite number"),
        ({"a": [math.nan]}, "has nan"),
        ({"a": [10**400]}, "finite number"),
        ({"a": datetime.date(2020, 1, 1)}, "in quotes"),
        ({"a": {"b": [1]}}, 'as "a.b"'),
        ({"a": {"min": 1}}, 'needs the key "max"'),
        ({"a": {"min": 1, "max": 2, "integr": True}}, 'did you mean "integer"'),
        ({"a": {"min": "1", "max": 2}}, "grid.a.min .* finite number"),
        ({"a": {"min": 0, "max": math.inf}}, "grid.a.max .* finite number"),
        ({"a": {"min": 2, "max": 2}}, "min below max"),
        ({"a": {"min": -1e308, "max": 1e308}}, "past the limit"),
        ({"a": {"min": 0, "max": 2**60, "integer": True}}, "past the limit"),
        ({"a": {**UNIT, "log": True}}, "above 0"),
        ({"a": {"min": 0.5, "max": 4, "integer": True}}, "whole numbers"),
        ({"a": {**UNIT, "step": 0}}, "step above 0"),
        ({"a": {**UNIT, "step": 2}}, "no larger than"),
        ({"a": {**UNIT, "step": 1e-20}}, "too small"),
        ({"a": {"min": 1, "max": 9, "step": 2, "log": True}}, "both log and step"),
    ],
)
def test_a_mistake_in_the_grid_is_named(given, message):
    with pytest.raises(BadInput, match=message):
        grid(given)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": ["mdoe"]}, 'did you mean "mode"'),
        ({"text": ["shift"]}, "not all strings"),
        ({"exclude": [{}]}, "rule 1 is empty"),
        ({"exclude": [{"mode": "fast"}, {"mdoe": "fast"}]}, 'rule 2 .* did you mean "mode"'),
        ({"exclude": [{"mode": "fast", "MODE": "best"}]}, "twice"),
        ({"exclude": [{"mode": "fsat"}]}, 'did you mean "fast"'),
        ({"exclude": [{"threads": "4"}]}, "without quotes"),
        ({"exclude": [{"mode": []}]}, "empty list"),
        ({"exclude": [{"mode": {"min": 1}}]}, "not numbers"),
        ({"exclude": [{"shift": 11}]}, "is never 11"),
        ({"exclude": [{"shift": {"above": 1}}]}, 'no key "above"'),
        ({"exclude": [{"shift": {"min": "__import__('os')"}}]}, "finite number"),
        ({"exclude": [{"shift": {"min": 2, "max": 1}}]}, "no larger than max"),
        ({"exclude": [{"mode": "fast"}] * 10_001}, "limit is 10,000"),
        ({"exclude": [{"threads": 4}]}, "rules out every option"),
    ],
)
def test_a_mistake_in_text_or_exclude_is_named(keys, message):
    with pytest.raises(BadInput, match=message):
        grid(MIXED, **keys)


def test_a_rule_excludes_an_option_only_if_all_its_keys_match():
    lists = {"level": [1, 2, 3, 4], "mode": ["a", "b", "c"]}
    rules = [{"Level": {"min": 3}, "mode": ["a", "b"]}, {"level": 1.0, "mode": "c"}]
    from_file = Space.from_catalogue(grid(lists).listed, Options(file="x.csv", exclude=rules))
    for space in (grid(lists, exclude=rules), from_file):
        left = {f"{one.params['level']}{one.params['mode']}" for one in space.listed}
        assert left == {"1a", "1b", "2a", "2b", "2c", "3c", "4c"}


def test_excluding_every_listed_option_is_refused():
    rules = [{"a": [1, 2]}]
    with pytest.raises(BadInput, match="rules out every option"):
        grid({"a": [1, 2]}, exclude=rules)
    with pytest.raises(BadInput, match="rules out every option"):
        Space.from_catalogue(grid({"a": [1, 2]}).listed, Options(file="x.csv", exclude=rules))


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_uses_levels_evenly(seed):
    space = grid({"ligand": list("abcdefghijkl"), "base": list("wxyz"), "heat": [1, 2, 3], "x": [0, 1]})
    for count in (12, 120):
        sample = space.sample(count, seed)
        for column in space.columns:
            uses = Counter(values(sample, column.name))
            assert len(uses) == len(column.levels)
            assert max(uses.values()) - min(uses.values()) <= 2


def test_a_sample_of_ranges_has_one_value_in_each_part_of_each_axis():
    sample = grid({"rate": {"min": 1e-9, "max": 10, "log": True}, "x": {"min": 0, "max": 10}}).sample(10, 3)
    for places in (np.log10(values(sample, "rate")) + 9, values(sample, "x")):
        assert np.abs(np.sort(places) - np.arange(10) - 0.5).max() <= 0.55


def test_steps_are_exact_decimals_and_whole_steps_are_integers():
    assert sorted(values(grid({"x": {"min": 0.1, "max": 0.55, "step": 0.1}}).sample(9, 1), "x")) == [
        *(0.1, 0.2, 0.3, 0.4, 0.5)
    ]
    tens = values(grid({"x": {"min": 0, "max": 30, "step": 10}}).sample(9, 1), "x")
    assert repr(sorted(tens)) == "[0, 10, 20, 30]"


ranges = st.one_of(
    st.builds(
        lambda low, width: {"min": low, "max": low + width}, st.floats(-1e6, 1e6), st.floats(1e-3, 1e9)
    ),
    st.builds(
        lambda low, times: {"min": low, "max": low * times, "log": True},
        st.floats(1e-100, 1e50),
        st.floats(1.001, 1e50),
    ),
    st.builds(
        lambda low, width, log: {"min": low, "max": low + width, "integer": True, "log": log},
        st.integers(1, 10**12),
        st.integers(1, 10**12),
        st.booleans(),
    ),
    st.builds(lambda step: {"min": -1, "max": 1, "step": step}, st.floats(1e-6, 2)),
)


@given(st.lists(ranges, min_size=1, max_size=3), st.integers(1, 30), st.integers(0, 2**31))
def test_samples_and_draws_are_distinct_in_range_and_survive_encoding(spans, count, seed):
    space = grid({f"p{index}": span for index, span in enumerate(spans)})
    sample = space.sample(count, seed)
    drawn = list(space.draw(count, seed, sample, [one.id for one in sample]))
    assert len({one.id for one in sample + drawn}) == len(sample + drawn) == min(2 * count, space.size or 99)
    for one in sample + drawn:
        assert one.id == option_id(one.params)
        for value, span in zip(one.params.values(), spans, strict=True):
            assert span["min"] <= value <= span["max"]
            assert isinstance(value, int) or not span.get("integer")
    assert Space.decode(space.encode(), space.drawing).sample(count, seed) == sample


def test_draws_are_both_near_the_best_and_everywhere():
    space = grid(dict.fromkeys("abcd", UNIT))
    best = Option.of(dict.fromkeys("abcd", 0.123456))
    drawn = np.array([list(one.params.values()) for one in space.draw(1000, 1, [best], [best.id])])
    distance = np.abs(drawn - 0.123456).max(axis=1)
    assert (distance < 0.05).sum() > 100
    assert (distance > 0.5).sum() > 250
    assert (drawn == 0).any(), "an optimum often lies on a bound"


def test_draws_obey_exclusions_even_near_an_option_from_outside_the_space():
    space = Space.decode(
        grid(MIXED, exclude=[{"mode": "fast", "shift": {"min": -4}}]).encode(), RULES[1].drawing
    )
    stranger = Option.of({"Mode": "other", "shift": 99, "rate": -1, "depth": "deep"})
    drawn = list(space.draw(300, 1, [stranger], []))
    assert len(drawn) == 300
    fast = [one for one in drawn if one.params["mode"] == "fast"]
    assert fast
    assert max(values(fast, "shift")) < -4


def test_the_last_options_of_an_unlisted_space_are_found_and_then_it_is_empty():
    space = grid({"n": {"min": 1, "max": 3000, "integer": True, "log": True}})
    ids = [Option.of({"n": n}).id for n in range(1, 3001)]
    assert values(space.draw(1, 1, [], ids[:-1]), "n") == [3000]
    assert len(space.draw(1, 1, [], ids)) == 0


def test_samples_and_draws_never_change_for_a_seed():
    ranged, listed = grid(MIXED), grid({"a": list(range(30)), "b": list("uvwxyz")})
    sample = ranged.sample(5, 7)
    assert digest(ranged.draw(50, 7, sample, []).encode())[:12] == "5df9f5b728f2"
    assert values(listed.sample(5, 7), "a") == [26, 10, 0, 21, 15]
    assert sample != ranged.sample(5, 8)
    assert listed.sample(5, 7) != listed.sample(5, 8)


def test_text_and_descriptors_survive_encoding():
    space = grid({"ligand": ["a", "b"], "prompt": ["Be brief.", "Think."]}, text="Prompt")
    described = replace(space.columns[0], descriptors=((1.0,), (2.0,)))
    copy = Space.decode(space.with_columns([described, space.columns[1]]).encode(), space.drawing)
    assert copy.columns == copy.listed.columns == (described, replace(space.columns[1], kind="text"))
    assert list(copy.listed) == list(space.listed)


def test_a_baseline_is_matched_to_levels_and_may_lie_outside_them():
    space = grid({"Level": [1, 5], "mode": ["a", "b"], "threads": 4})
    inside = space.option({"level": 5.0, "MODE": "a"}, "baseline")
    assert repr(inside.params) == "{'Level': 5, 'mode': 'a', 'threads': 4}"
    assert inside in list(space.listed)
    assert space.option({"level": 7, "mode": "z"}, "baseline").params["mode"] == "z"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n": 1}, 'needs a value for "mode"'),
        ({"n": 1, "mode": "a", "mood": 1}, 'did you mean "mode"'),
        ({"n": 1, "N": 2, "mode": "a"}, "twice"),
        ({"n": "1", "mode": "a"}, "baseline.n .* should be a number"),
        ({"n": True, "mode": "a"}, "should be a number"),
        ({"n": 1.5, "mode": "a"}, "whole number"),
        ({"n": 1, "mode": 3}, "should be a string"),
    ],
)
def test_a_mistake_in_a_baseline_is_named(params, message):
    with pytest.raises(BadInput, match=message):
        grid({"n": {"min": 1, "max": 5, "integer": True}, "mode": ["a", "b"]}).option(params, "baseline")


def test_rounding_arrays_gives_the_same_bits_as_round():
    rng = np.random.default_rng(0)
    digits = rng.integers(-3, 26, 5000)
    halves = (rng.integers(-(10**6), 10**6, len(digits)) + 0.5) / 10.0**digits
    spread = rng.normal(size=len(digits)) * 10.0 ** (rng.integers(-3, 20, len(digits)) - digits)
    for numbers in (halves, np.nextafter(halves, np.inf), spread, spread * 1e30):
        expected = np.array(list(map(round, numbers.tolist(), digits.tolist())))
        assert round_each(numbers, digits).tobytes() == expected.tobytes()
