import ast
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet import BadInput
from trialfleet.api import fingerprint as fingerprints

NOTEBOOK = '''
import collections, dataclasses, enum, functools, itertools, logging, math, re, threading
import numpy as np
import polars as pl
import pydantic
from os import environ
from random import gauss
from numpy.random import rand
from math import sin as wave

SCALE = 2
UNUSED = 1
CONFIG = {"epochs": 10, "rate": None, "tags": {"a", "b", "c"}}
WEIGHTS = np.array([1.5, 2.5])
DATA = pl.DataFrame({"label": ["cat", "dog"]})
PATTERN = re.compile("x+")
RNG = np.random.default_rng(5)
LOG, LOCK, TICKS = logging.getLogger("mine"), threading.Lock(), itertools.count()
calls, history, counts, lazy, memo = 0, [], collections.Counter(), None, {}

class Mode(enum.Enum):
    FAST = "quick"

@dataclasses.dataclass
class Model:
    depth: int = 3
    used: int = 0
    BIAS = 0.25

    def predict(self, x):
        self.used += 1
        return self.depth * x + self.BIAS + self.extra + self.still() + self.named()

    @property
    def extra(self):
        return 11

    @staticmethod
    def still():
        return 12

    @classmethod
    def named(cls):
        return 13

class Knobs(pydantic.BaseModel):
    width: int = pydantic.Field(41, ge=1)

MODEL = Model(depth=4)

def inner(x):
    return 0 if x <= 0 else inner(x - 1) + 17

@functools.lru_cache(maxsize=None)
def cached(x):
    return inner(x) + 19

def count():
    global calls, lazy
    calls += 1
    if lazy is None:
        lazy = Model()

def shift(by):
    return lambda x: x + by

STEPS = {"up": shift(21), "down": shift(-21)}
half = functools.partial(round, ndigits=6)
each = np.vectorize(lambda x: x + 23)

def make(offset):
    tries = 0

    def objective(x, power=29, *, floor=-31, seen=[]):
        """Scores an option."""
        nonlocal tries
        tries += 1
        count()
        history.append((x, calls, lazy, next(TICKS), RNG.random(), gauss(), rand(), environ, Knobs()))
        seen.append(x)
        counts[x] += 1
        memo[x] = Model(x)
        objective.last = x
        CONFIG["rate"] = x
        with LOCK:
            LOG.debug("at %s", x)
        try:
            total = math.cos(x) + wave(x) + sum(w * SCALE for w in np.append(WEIGHTS, 0))  # a comment
        except ValueError:
            total = 0
        total += cached(x) + MODEL.predict(x) + STEPS["up"](x) + half(x) + each(x) + len(DATA)
        known = Mode.FAST.value in {"slow", "quick", "even"} and PATTERN.match("x")
        return max(total + offset + power + CONFIG["epochs"] + bool(known), floor)

    return objective

objective = make(37)
'''


def define(source, name="<cell 1>", by_statement=False):
    """As a script does, or one statement at a time as a notebook does. No source file exists."""
    namespace, tree = {"__name__": "__main__"}, ast.parse(source)
    for part in [ast.Module([node], []) for node in tree.body] if by_statement else [tree]:
        exec(compile(part, name, "exec"), namespace)
    return namespace


def fingerprint(function):
    with fingerprints.fingerprinted(function) as code:
        return code


def edited(old, new):
    assert NOTEBOOK.count(old) == 1
    return fingerprint(define(NOTEBOOK.replace(old, new))["objective"])


@pytest.fixture(scope="module")
def original():
    return fingerprint(define(NOTEBOOK)["objective"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total + offset", "total - offset"),
        ("math.cos", "math.tan"),
        ("import sin", "import tan"),
        ("except ValueError", "except KeyError"),
        ("power=29", "power=30"),
        ("floor=-31", "floor=-32"),
        ("ndigits=6", "ndigits=7"),
        ("make(37)", "make(38)"),
        ("SCALE = 2", "SCALE = 2.0"),
        ('"epochs": 10', '"epochs": 11'),
        ("1.5, 2.5", "1.5, 2.6"),
        ('"dog"', '"cow"'),
        ('"x+"', '"y+"'),
        ("default_rng(5)", "default_rng(6)"),
        ('FAST = "quick"', 'FAST = "brisk"'),
        ("Field(41", "Field(42"),
        ("depth=4", "depth=5"),
        ("BIAS = 0.25", "BIAS = 0.5"),
        ("self.depth * x", "self.depth / x"),
        ("return 11", "return 0"),
        ("return 12", "return 0"),
        ("return 13", "return 0"),
        ("+ 17", "+ 18"),
        ("+ 19", "+ 20"),
        ("+ 23", "+ 24"),
        ('shift(21), "down": shift(-21)', 'shift(-21), "down": shift(21)'),
    ],
)
def test_an_edit_to_anything_that_the_function_reaches_is_seen(old, new, original):
    assert edited(old, new) != original


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another\n\n"),
        ("Scores an option.", "Rates it."),
        ("UNUSED = 1", "UNUSED = 2"),
        ("max(total + offset", "max(\n\ntotal\n + offset"),
        ("= 0, [],", "= 5, [1],"),
        ("tries = 0", "tries = 9"),
    ],
)
def test_comments_layout_unused_names_and_tallies_are_no_edit(old, new, original):
    assert edited(old, new) == original


def test_it_is_the_same_in_any_cell_and_in_another_process(original):
    assert fingerprint(define("\n" * 9 + NOTEBOOK, "<cell 42>", by_statement=True)["objective"]) == original
    ending = (
        "from trialfleet.api.fingerprint import fingerprinted as f\nwith f(objective) as code: print(code)"
    )
    command, env = [sys.executable, "-c", NOTEBOOK + ending], os.environ | {"PYTHONHASHSEED": "7"}
    assert (
        subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout.strip()
        == original
    )


def test_what_the_function_changes_during_runs_is_no_edit_but_a_later_change_is(original):
    notebook = define(NOTEBOOK)
    for x in (1, 2, 3):
        with fingerprints.fingerprinted(notebook["objective"]) as code:
            assert code == original
            notebook["objective"](x)
    notebook["CONFIG"]["epochs"] = 20
    assert fingerprint(notebook["objective"]) != original


def test_a_helper_that_is_redefined_during_a_run_is_still_an_edit(original):
    notebook = define(NOTEBOOK)
    with fingerprints.fingerprinted(notebook["objective"]):
        exec("def inner(x): return 0", notebook)
    assert fingerprint(notebook["objective"]) != original


@pytest.mark.parametrize(
    "source",
    [
        "import mine.parts\ndef objective(x): return mine.parts.helper(x)",
        "from mine.parts import helper\ndef objective(x): return helper(x)",
        "from mine import parts\ndef objective(x): Exception().GAIN = parts.GAIN",
        "def objective(x):\n from mine import parts\n return parts.helper(x)",
        "def objective(x):\n from mine.parts import helper\n return helper(x)",
    ],
)
def test_the_users_own_modules_are_followed(source, tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def with_module(text):
        (tmp_path / "mine/parts.py").write_text(f"{text}\ndef helper(x): return x * GAIN")
        try:
            function = define(source)["objective"]
            first = fingerprint(function)
            function(1)
            assert fingerprint(function) == first
            return first
        finally:
            del sys.modules["mine"], sys.modules["mine.parts"]

    assert with_module("GAIN = 1") == with_module("GAIN = 1\nOTHER = 2") != with_module("GAIN = 2")


def test_a_class_in_a_namespace_with_no_name_is_the_users():
    def with_value(value):
        exec(f"class Objective:\n def __call__(self, x): return {value}", namespace := {})
        return fingerprint(namespace["Objective"]())

    assert with_value(1) == with_value(1) != with_value(2)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(st.text(max_size=1), inner)
    ),
    max_leaves=5,
)


@given(VALUES, VALUES)
def test_closures_agree_exactly_when_their_values_do(a, b):
    assert (fingerprint((lambda held: lambda: held)(a)) == fingerprint((lambda held: lambda: held)(b))) == (
        repr(a) == repr(b)
    )


def test_cycles_are_read_and_data_past_the_limits_is_refused(monkeypatch):
    ring = []
    ring.append(ring)
    assert fingerprint(lambda: ring)
    for _ in range(5000):
        ring = [ring]
    with pytest.raises(BadInput, match="nested too deeply"):
        fingerprint(lambda: ring)
    ring = list(range(2000))
    monkeypatch.setattr(fingerprints, "MAX_VALUES", 1000)
    with pytest.raises(BadInput, match="more than 1,000 separate values"):
        fingerprint(lambda: ring)
