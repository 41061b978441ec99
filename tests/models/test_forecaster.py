import json
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from support.model_server import after, completion, error, learner, prompt_of
from support.plugins import context_for, pinning_for
from trialfleet_core.digests import shuffled
from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.protocol.outcomes import Observation, Outcome
from trialfleet_core.protocol.usage import Usage
from trialfleet_core.space.options import Catalogue, Column
from trialfleet_core.study.spec import Metric
from trialfleet_workers.forecasters.llm import LanguageModel
from trialfleet_workers.forecasters.llm.fitting import fit_evidence, row_tokens
from trialfleet_workers.forecasters.llm.prompts import evidence_rows
from trialfleet_workers.models.structured import read_answer
from trialfleet_workers.plugins.interfaces import Card, ForecastRequest, ReflectRequest
from trialfleet_workers.plugins.registry import find

METRICS = [Metric(name="score", goal="max")]
COLUMNS = [Column("x", "number", tuple(range(10))), Column("y", "number", tuple(range(10)))]
GRID = Catalogue.build(COLUMNS, np.indices((10, 10)).reshape(2, -1).T)
EVERYTHING = [Observation(o, Outcome("ok", {"score": 10.0 * o.params["x"] + o.params["y"]})) for o in GRID]
EVIDENCE = EVERYTHING[:40]
OPTIONS = GRID.take([90, 50, 70])
CARD = Card("c1", json.dumps({"name": "x", "all": 5, "means": {}}), [EVIDENCE[0].option.id])
REFLECT = ReflectRequest(EVIDENCE, METRICS, 3)
FORECAST = ForecastRequest(OPTIONS, EVIDENCE, METRICS, 3, [CARD])


@pytest.fixture
def context(tmp_path):
    return context_for(tmp_path)


def model_on(server, **keys):
    return LanguageModel.parse({"model": "m", "base_url": server.url} | keys, "forecaster")


def test_the_plug_in_is_registered_and_its_settings_survive_storage(server):
    model = model_on(server, reflect=False, price={"input": 0.1, "output": 3})
    stored = model.model_dump(mode="json", exclude_defaults=True)
    assert stored["reflect"] is False
    assert find("forecaster", "llm").parse(stored) == model


def test_cards_cite_evidence_and_forecasts_cite_cards(server, context):
    model = model_on(server, instructions="Yields are in percent.")
    cards = model.reflect(REFLECT, context)
    assert [card.cites for card in cards] == [[seen.option.id for seen in EVIDENCE[:8]]] * 2
    forecast = model.forecast(replace(FORECAST, cards=cards), context)
    truth = [10 * option.params["x"] + option.params["y"] for option in OPTIONS]
    assert list(np.argsort(forecast.quantiles[:, 0, 1])) == list(np.argsort(truth))
    assert json.loads(context.attachments["citations"]) == {option.id: ["c1", "c2"] for option in OPTIONS}
    assert "evidence" not in prompt_of(server.requests[1])
    for request in server.requests:
        assert request["messages"][0]["content"].endswith("Yields are in percent.")
        validate(learner(request), request["response_format"]["json_schema"]["schema"])


def test_without_reflection_forecasts_see_and_cite_raw_evidence(server, context):
    model_on(server, reflect=False).forecast(FORECAST, context)
    assert len(prompt_of(server.requests[0])["evidence"]) == len(EVIDENCE)
    assert json.loads(context.attachments["citations"])[next(iter(OPTIONS)).id][0] == EVIDENCE[0].option.id


def test_forecasts_follow_the_options_whatever_order_the_model_answers_in(server, context):
    straight = model_on(server, reflect=False).forecast(FORECAST, context)
    server.script = lambda request: {"forecasts": dict(reversed(learner(request)["forecasts"].items()))}
    assert (model_on(server, reflect=False).forecast(FORECAST, context).quantiles == straight.quantiles).all()


def test_the_placebo_is_asked_the_same_but_for_its_outcomes(server, context):
    outcomes = shuffled([seen.outcome for seen in EVIDENCE], 1)
    placebo = [Observation(seen.option, outcome) for seen, outcome in zip(EVIDENCE, outcomes, strict=True)]
    model_on(server).reflect(REFLECT, context)
    model_on(server).reflect(replace(REFLECT, evidence=placebo), context)
    assert server.requests[0] != server.requests[1]
    for request in server.requests:
        prompt = prompt_of(request)
        request["messages"][-1] = prompt | {"evidence": [row | {"metrics": 0} for row in prompt["evidence"]]}
    assert server.requests[0] == server.requests[1]


def test_the_reason_for_a_failure_is_never_shown():
    failed = Observation(EVIDENCE[0].option, Outcome("failed", reason="x=3 crashed"))
    assert "crashed" not in json.dumps(evidence_rows([failed]))


def test_no_evidence_gives_no_cards_for_nothing_and_is_still_forecast(server, context):
    model, nothing = model_on(server), replace(REFLECT, evidence=[])
    assert (model.reflect(nothing, context), model.worst_case(nothing, context)) == ((), Usage())
    assert server.requests == []
    model.forecast(replace(FORECAST, evidence=[], cards=[]), context).check(3, 1)


def test_a_reply_without_usage_costs_exactly_what_was_reserved(server, tmp_path):
    server.script = lambda request: completion(request, learner(request), usage=None)
    model = model_on(server, price={"input": 3, "output": 15})
    for method, request in ((model.reflect, REFLECT), (model.forecast, FORECAST)):
        method(request, context := context_for(tmp_path, attempt=2))
        assert context.spent == model.worst_case(request, context_for(tmp_path)).as_estimate()


def test_a_schema_that_a_server_refuses_is_sent_again_without_length_limits(server, tmp_path, monkeypatch):
    def claude(request):
        if re.search("(max|min)(Items|Length)", json.dumps(request["response_format"])):
            return error(400, "output_format.schema: For 'array' type, property 'maxItems' is not supported")
        return replies.pop(0) if replies else learner(request)

    def attempt(earlier):
        """Each attempt runs as if on a worker that has not met the server before."""
        monkeypatch.setattr("trialfleet_workers.models.structured._refuse_length_limits", set())
        context = after(earlier, context_for(tmp_path))
        with suppress(Fault):
            cards.extend(model_on(server).reflect(REFLECT, context))
        assert context.spent.model_calls == 1
        return context

    server.script, replies, cards = claude, ["Sorry."], []
    attempt(attempt(attempt(None)))
    assert len(cards) == 2 and len(server.requests) == 3
    assert server.requests[0]["messages"] == server.requests[2]["messages"]


def test_a_server_that_refuses_every_schema_pauses_and_names_the_setting(server, tmp_path):
    server.script = lambda request: error(400, "This response_format type is unavailable now")
    kinds = []
    for _ in range(2):
        with pytest.raises(Fault) as raised:
            model_on(server, model="no-schemas").reflect(REFLECT, context_for(tmp_path))
        kinds.append(raised.value.kind)
    assert kinds == [FaultKind.TRANSIENT, FaultKind.FATAL]
    assert 'unsupported = ["response_format"]' in str(raised.value)


def test_the_seed_changes_only_after_an_invalid_reply(server, tmp_path):
    for attempt in (0, 0, 1):
        model_on(server).forecast(FORECAST, context_for(tmp_path, attempt=attempt))
    first, again, retried = (request["seed"] for request in server.requests)
    assert first == again != retried


WHOLE = '{"cards": [{"text": "a } and ``` </think>", "cites": ["e1"]}]}'


@pytest.mark.parametrize(
    ("text", "finish"),
    [
        (f"```json\n{WHOLE}\n```", "stop"),
        (f"Here you are:\n```\n{WHOLE}\n```\nAnything else?", "stop"),
        (f'<think>perhaps {{"cards": []}}</think>\n{WHOLE}', "stop"),
        (f'perhaps {{"cards": []}}</think>{WHOLE}', "stop"),
        (f"<think>the tag stays open\n{WHOLE.replace('</think>', '')}", "stop"),
        (f"```json\n{WHOLE}", "length"),
        ([{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": WHOLE}], "stop"),
    ],
)
def test_a_whole_answer_is_read_however_it_is_wrapped(text, finish):
    answer = read_answer({"message": {"content": text}, "finish_reason": finish}, "cards")
    assert answer["cards"][0]["cites"] == ["e1"]


@pytest.mark.parametrize(
    ("text", "finish", "words"),
    [
        (WHOLE[:-3], "length", "cut off"),
        ('<think>a draft: {"cards": []}', "length", "cut off"),
        ('A draft: {"cards": []} and now {"cards": [{"te', "length", "cut off"),
        ('<think>a draft: {"cards": []} but wait', "stop", "no whole JSON"),
        ('<think>{"cards": []}</think>', "stop", "is empty"),
        ('{"cards": [], "cards": []}', "stop", "no whole JSON"),
        ('{"a":' * 50_000, "stop", "no whole JSON"),
        ("", "stop", "is empty"),
        (None, "content_filter", "refusal"),
        ('{"cards": [{"text": "t", "cites": ["e41"]}]}', "stop", "cites 'e41'"),
        ('{"cards": [{"text": "t", "cites": []}]}', "stop", "cards.0.cites"),
        ('{"cards": [{"text": " ", "cites": ["e1"]}]}', "stop", "cards.0.text"),
        ('{"cards": [{"text": "\\ud800", "cites": ["e1"]}]}', "stop", "cards.0.text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_reflection_is_invalid_recorded_and_paid_for(server, context, text, finish, words):
    server.script = lambda request: completion(request, text, finish)
    with pytest.raises(Fault, match=words) as raised:
        model_on(server).reflect(REFLECT, context)
    assert raised.value.kind == FaultKind.INVALID
    assert context.spent.tokens == server.tokens > 0
    assert len(json.loads(context.attachments["calls"])) == len(server.requests) == 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda all: all.pop("o2"), "leaves out the option 'o2'"),
        (lambda all: all.update(o4=all["o1"]), "'o4', which was not asked for"),
        (lambda all: all["o1"].update(cites=["c2"]), "cites 'c2'"),
        (lambda all: all["o1"].update(success=1.5), "outside 0 to 1"),
        (lambda all: all["o1"].update(success=True), "o1.success"),
        (lambda all: all["o1"].update(metrics={}), "leaves out the metric"),
        (lambda all: all["o1"]["metrics"]["score"].update(p10=99), "not in the order"),
        (lambda all: all["o1"]["metrics"]["score"].update(p50=float("nan")), "finite"),
        (lambda all: all["o1"]["metrics"]["score"].update(p90=10**400), "p90"),
    ],
)
def test_a_forecast_that_is_wrong_anywhere_is_invalid_and_never_repaired(server, context, spoil, words):
    def script(request):
        spoil((answer := learner(request))["forecasts"])
        return answer

    server.script = script
    with pytest.raises(Fault, match=words) as raised:
        model_on(server).forecast(FORECAST, context)
    assert raised.value.kind == FaultKind.INVALID


@pytest.mark.parametrize("reflects", [True, False])
def test_too_much_evidence_is_cut_to_the_context_and_keeps_the_best(server, context, reflects):
    model = model_on(server, context_tokens=6000, max_output_tokens=1000, reflect=reflects)
    request = replace(REFLECT if reflects else FORECAST, evidence=EVERYTHING)
    (model.reflect if reflects else model.forecast)(request, context)
    scores = [row["metrics"]["score"] for row in prompt_of(server.requests[0])["evidence"]]
    assert 5000 < model.worst_case(request, context).tokens <= 6000
    assert context.observed["evidence_shown"] == len(scores) < 100
    assert {99, 98, 97} <= set(scores) and min(scores) < 50


def test_cards_that_do_not_fit_are_left_out(server, context):
    request = replace(FORECAST, cards=[Card("c0", "x" * 200_000, []), CARD])
    model_on(server).forecast(request, context)
    assert [card["id"] for card in prompt_of(server.requests[0])["cards"]] == ["c1"]


@given(st.integers(0, 100), st.integers(0, 12_000), st.integers(0, 2**31))
def test_fitted_evidence_keeps_its_order_and_its_room(count, room, seed):
    evidence = EVERYTHING[:count]
    fitted = fit_evidence(evidence, METRICS, room, seed)
    assert fitted == [seen for seen in evidence if seen in fitted]
    assert sum(map(row_tokens, evidence_rows(fitted))) <= room
    assert fitted == evidence or sum(map(row_tokens, evidence_rows(evidence))) > room


def bound(server, tmp_path, listed=GRID, tables=None, **keys):
    model, pinning = model_on(server, **keys), pinning_for(tmp_path, listed, "forecaster", **(tables or {}))
    return model, pinning, model.bind(pinning)


def test_chunks_shrink_to_fit_the_answer_and_the_prompt(server, tmp_path):
    traits = bound(server, tmp_path)[2]
    assert (traits.metered, traits.reflects, traits.shortlist, traits.chunk) == (True, True, 100, 25)
    assert bound(server, tmp_path, max_output_tokens=600)[2].chunk == 4
    essays = Catalogue.build([Column("p", "text", ("a" * 20_000, "b"))], np.array([[0], [1]]))
    assert bound(server, tmp_path, essays)[2].chunk == 3


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tables": {"budget": {"usd": 1}}}, "needs a price"),
        ({"shortlist": 4}, r"at least \[design\] batch"),
        ({"context_tokens": 4096}, "lower max_output_tokens"),
        ({"context_tokens": 8000, "chunk": 100}, "or chunk"),
        ({"reflct": False}, "did you mean"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_spent(server, tmp_path, keys, words):
    with pytest.raises(BadInput, match=words):
        bound(server, tmp_path, **keys)


def test_the_estimate_covers_what_a_round_reserves(server, tmp_path, context):
    design = {"design": {"sample": 40, "rounds": 1}}
    model, pinning, traits = bound(server, tmp_path, tables=design, price={"input": 3, "output": 15})
    cards, reserved = model.reflect(REFLECT, context), model.worst_case(REFLECT, context)
    for rows in (range(40, 65), range(65, 90), range(90, 100)):
        reserved += model.worst_case(replace(FORECAST, options=GRID.take(rows), cards=cards), context)
    estimate = model.estimate(traits, pinning)
    assert estimate.model_calls == reserved.model_calls == 4
    assert reserved.usd <= estimate.usd < 2 * reserved.usd
