import json
from pathlib import Path

import pytest

from support.model_server import ModelServer
from support.repos import candidates, git

CONTEXT = Path(__file__).parents[2] / "examples" / "context"
FILES = ("training.jsonl", "checks/validation.jsonl", "holdout/sealed.jsonl")
TRAINING, VALIDATION, SEALED = (
    {case["ticket"]: case["queue"] for case in map(json.loads, (CONTEXT / name).read_text().splitlines())}
    for name in FILES
)
RULE = "Anything about a battery or a brake goes to safety."


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ModelServer() as running:
        yield running


def is_proposal(request):
    return "response_format" in request


def models(addition):
    """One adds a line to the context. The other misroutes batteries and brakes unless it has the rule."""

    def answer(request):
        system, user = (message["content"] for message in request["messages"])
        if is_proposal(request):
            text = f"{json.loads(user)['files']['context.md']}{addition}\n"
            return {"hypothesis": addition, "edits": [{"path": "context.md", "search": "", "replace": text}]}
        guesses = RULE not in system and ("battery" in user or "brake" in user)
        return "workshop" if guesses else f"{(VALIDATION | SEALED)[user].title()}."

    return answer


def on(server):
    def change(study):
        study["design"].update(rounds=1, batch=1, retests=2, confirm={"repeats": 2})
        study["proposer"]["base_url"] = study["gateway"]["models"]["router"]["base_url"] = server.url

    return change


def test_a_rule_that_helps_is_kept_and_fitting_is_billed_apart_from_use(desk, example, server):
    server.script = models(RULE)
    example("context", on(server))
    summary = desk.call("run", "study.toml", "--json").json
    best, start = summary["best"], summary["best"]["versus_baseline"]
    assert (best["cases"], best["metrics"]["accuracy"], start["metrics"]["accuracy"]) == ("sealed", 1, 0.8)
    assert start["better"] and start["metrics"]["tokens"] < best["metrics"]["tokens"]
    phases = summary["spent_by_phase"]
    assert phases["propose"]["model_calls"] == 1 and {"evaluate", "retest", "confirm"} < set(phases)
    assert sum(phase["tokens"] for phase in phases.values()) == server.tokens

    [prompt] = [request["messages"][1]["content"] for request in server.requests if is_proposal(request)]
    assert [ticket for ticket in TRAINING | VALIDATION | SEALED if ticket in prompt] == [*TRAINING]
    assert "a ticket for safety was sent to 'workshop'" in prompt
    is_sealed = [request["messages"][1]["content"] in SEALED for request in server.requests]
    assert is_sealed == sorted(is_sealed) and sum(is_sealed) == 2 * 2 * len(SEALED)
    desk.call("branch", summary["run"])
    assert git(desk.folder, "show", f"trialfleet/{summary['run']}:context.md").endswith(RULE)


def test_it_says_no_change_when_the_starting_text_wins(desk, example, server):
    server.script = models("Think carefully.")
    example("context", on(server))
    said = desk.call("run", "study.toml").out
    assert "No change: the starting tree" in said and "By phase:" in said
    assert [line["decision"] for line in candidates(desk, "context")] == ["reject"]


@pytest.mark.parametrize("name", FILES[1:])
def test_a_training_case_among_the_others_is_refused(desk, example, server, name):
    example("context", on(server))
    case = (desk.folder / FILES[0]).read_text().splitlines()[0]
    desk.write(name, (desk.folder / name).read_text() + case)
    git(desk.folder, "commit", "-qam", "Repeat a case")
    assert f"line 21 of {name} is the same case" in desk.call("run", "study.toml", code=2).err
    assert not server.requests
