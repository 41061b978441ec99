"""The `command` forecaster, with the program that the manual shows."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from support.images import base_image
from support.plugins import context_for, pinning_for
from trialfleet_core.errors import Fault, FaultKind
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.space.options import Catalogue, Column, Option
from trialfleet_workers.plugins.interfaces import ForecastRequest
from trialfleet_workers.plugins.registry import find

OPTIONS = Catalogue.build([Column("x", "number", (1, 2, 8))], np.array([[0], [1], [2]]))
EVIDENCE = [
    Observation(Option.of({"x": 0}), Outcome("ok", {"score": 10})),
    Observation(Option.of({"x": 9}), Outcome("ok", {"score": 50})),
    Observation(Option.of({"x": 3}), Outcome("failed", reason="x was 3")),
]
MANUAL = Path(__file__).parents[2] / "docs" / "command-forecaster.md"


@pytest.fixture
def forecast(folder):
    def run(source, evidence=EVIDENCE, **keys):
        (folder / "forecast.py").write_text(source)
        keys |= {"command": ["python3", "forecast.py"], "files": ["forecast.py"]}
        forecaster = find("forecaster", "command").parse(keys, "forecaster")
        pinning = pinning_for(folder, OPTIONS, "forecaster")
        run.context = context_for(folder.parent, pinning, forecaster.bind(pinning))
        request = ForecastRequest(OPTIONS, evidence, list(pinning.study.metrics.values()), 5)
        return forecaster.forecast(request, run.context)

    return run


def edited(change):
    return f"""import json, sys
question = json.load(sys.stdin)
print(json.dumps(question), file=sys.stderr)
f = [dict(option=o["option"], metrics=dict(score=[0, o["params"]["x"], 9])) for o in question["options"]]
{change}
print(json.dumps(dict(forecasts=f)))"""


@pytest.mark.parametrize("isolation", ["process", "bubblewrap", "podman"])
def test_the_manuals_program_forecasts_under_any_isolation(forecast, isolation):
    source = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    keys = {"isolation": isolation, **({"image": base_image()} if isolation == "podman" else {})}
    medians = forecast(source, **keys).quantiles[:, 0, 1]
    assert dict(zip((one.params["x"] for one in OPTIONS), medians, strict=True)) == {1: 10, 2: 10, 8: 50}
    assert forecast(source, evidence=[]).success.shape == (3,)


def test_the_question_is_as_documented_and_the_answer_may_come_in_any_order(forecast):
    answer = forecast(edited("f.reverse()"))
    assert answer.quantiles[:, 0, 1].tolist() == [one.params["x"] for one in OPTIONS]
    question = json.loads(forecast.context.attachments["stderr"])
    assert list(question) == ["seed", "metrics", "parameters", "evidence", "options"]
    assert question["metrics"] == [{"name": "score", "goal": "max"}]
    failed = {"option": EVIDENCE[2].option.id, "params": {"x": 3}, "status": "failed", "metrics": {}}
    assert question["evidence"][2] == failed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("f.pop()", "1 of 3 options are missing"),
        ("f.append(f[0])", "twice"),
        ("f[0]['option'] = 'other'", "not eligible"),
        ("f[1]['metrics'] = {}", 'metric "score"'),
        ("f[1]['metrics']['score'] = [1, 2]", "forecasts.1.metrics.score"),
        ("f[1]['metrics']['score'] = [1, '2', 3]", "valid number"),
        ("f[1]['metrics']['score'] = [1, 2, 10**400]", "number"),
        ("f[1]['metrics']['score'] = [3, 2, 1]", "order"),
        ("f[1]['success'] = float('nan')", "finite"),
        ("f[1]['success'] = 2", "outside 0 to 1"),
        ("raise KeyError('bug')", "KeyError: 'bug'"),
        ("print('Error: no prior'); sys.exit('cleaning up')", "exited with 1: Error: no prior\n"),
        ("f[1]['metrics'] = dict(scor=[1, 2, 3])", 'returned were "scor"; did you mean "scor"'),
        ("sys.exit(print(json.dumps(dict(forecast=f))))", '"forecasts" is missing.*did you mean "forecast"'),
    ],
)
def test_an_answer_that_is_wrong_anywhere_is_invalid_as_a_whole(forecast, change, message):
    with pytest.raises(Fault, match=message) as caught:
        forecast(edited(change))
    assert caught.value.kind is FaultKind.INVALID
