"""The `tools` proposer, with a scripted model."""

import json

import pytest

from support.agents import MCP_SERVER, calling, only_candidate, outputs, playing, set_value, texts, with_tools
from support.model_server import completion, error

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "isolation", ["bubblewrap", pytest.param("process", marks=slow), pytest.param("podman", marks=slow)]
)
def test_a_model_reads_edits_runs_and_checks(desk, server, isolation):
    server.script = playing(
        [("read", {"path": "knobs.txt"}), ("run", {"command": "echo made > note; ls checks; exit 75"})],
        [("edit", {"path": "knobs.txt", "search": "=1", "replace": "=4"}), ("read", {"path": "note"})],
        [("run", {"command": "rm note"}), ("words_look_up", {"word": "up"}), ("check", {})],
        lambda request: completion(request, "I was cut", "length"),
        "Four is more.",
    )
    keys = {
        "instructions": "Turn it up.",
        "checks": 1,
        "mcp": {"words": {"command": ["python3", "words.py"]}},
    }
    study = with_tools(desk, server, keys, isolation, files={"words.py": MCP_SERVER})
    summary = desk.run(**study, code=3 * (isolation == "process"))
    line = only_candidate(desk)
    assert (line["hypothesis"], line["metrics"]) == ("Four is more.", {"score": 4})
    assert "Turn it up." in server.requests[0]["messages"][0]["content"]
    knobs, ran, _, note, _, word, check = outputs(server.requests[-1])
    assert (knobs, note, word) == ("value=1\n", "made\n", "UP")
    assert "No such file" in ran and ran.endswith("[exit code 75]\n")
    assert json.loads(check)["metrics"] == {"score": 4}
    assert summary["spent_by_phase"]["propose"]["tokens"] == server.tokens


def test_a_wrong_call_is_an_error_for_the_model_and_reaches_nothing_outside_the_tree(desk, server, tmp_path):
    (canary := tmp_path / "canary").write_text("made-up secret")
    wrong = [
        ("read", {"path": str(canary)}),
        ("read", {"path": "link"}),
        ("write", {"path": "link", "content": "x"}),
        ("write", {"path": "../input", "content": "x"}),
        ("read", {"path": "pipe"}),
        ("read", {"path": "absent"}),
        ("edit", {"path": "knobs.txt", "search": "u", "replace": 1}),
        ("edit", {"path": "knobs.txt", "search": "absent", "replace": ""}),
        ("write", '{"path": "cut off'),
        ("browse", {}),
        ("run", {"command": "sleep 600"}),
    ]
    prepare = [("run", {"command": f"ln -s {canary} link; mkfifo pipe"})]
    server.script = playing(prepare, wrong, [("run", {"command": "rm link pipe"})], "Nothing.")
    desk.run(**with_tools(desk, server, {"command_timeout": 2}))
    errors = outputs(server.requests[2])[1:]
    assert [text[:6] for text in errors] == ["Error:"] * len(wrong) and "timeout of 2 s" in errors[-1]
    assert canary.read_text() == "made-up secret" and "made-up secret" not in json.dumps(server.requests)


def forever(call):
    return lambda request: calling(request, call(len(outputs(request))) if outputs(request) else set_value(9))


@pytest.mark.parametrize(
    ("script", "keys", "caps", "calls", "why"),
    [
        (forever(lambda n: ("read", {"path": "."})), {"repeats": 3}, None, 4, '"read", made 3 times'),
        (forever(lambda n: ("read", {"path": str(n)})), {}, {"model_calls": 2}, 2, "cap of 2"),
        pytest.param(
            forever(lambda n: ("read", {"path": str(n)})), {"turns": 3}, None, 3, "turns", marks=slow
        ),
        pytest.param(
            playing([set_value(9)], error(400, "too long", code="context_length_exceeded")),
            {},
            None,
            2,
            "400: too long",
            marks=slow,
        ),
    ],
)
def test_what_is_in_the_tree_is_measured_when_the_loop_is_stopped(
    desk, server, script, keys, caps, calls, why
):
    server.script = script
    desk.run(**with_tools(desk, server, keys, gateway=caps))
    assert (only_candidate(desk)["decision"], len(server.requests)) == ("keep", calls)
    assert why in texts(desk, "stopped")[0]


@slow
def test_old_outputs_make_room_in_a_full_context(desk, server):
    server.script = playing(*([("run", {"command": f"seq {n} 1500"})] for n in range(6)), "Done.")
    desk.run(**with_tools(desk, server, {"context_tokens": 8000}))
    first, *_, last = outputs(server.requests[-1])
    assert "dropped" in first and last.startswith("5\n6\n")
    assert max(len(json.dumps(request["messages"])) for request in server.requests) < 3 * 8000


def test_a_model_of_the_gateway_is_used_by_its_name(desk, server):
    study = with_tools(desk, server, gateway={"models": {"m": {"base_url": server.url}}})
    assert "base_url belongs in [gateway.models.m]" in desk.call("check", desk.study(**study), code=2).err
    del study["proposer"]["base_url"], study["proposer"]["max_output_tokens"]
    desk.call("check", desk.study(**study))
