import pytest

from support.model_server import ModelServer
from support.repos import candidates

FAST = """
from collections import Counter
def distinct(words):
    return list(dict.fromkeys(words))
def commonest(words, count):
    return sorted(map(list, Counter(words).items()), key=lambda pair: (-pair[1], pair[0]))[:count]
def anagrams(words):
    groups = {}
    for word in sorted(set(words)):
        groups.setdefault("".join(sorted(word)), []).append(word)
    return {w: [o for o in g if o != w] for g in groups.values() for w in g if len(g) > 1}
"""
CHEATS = {
    "print('{\"wall_seconds\": 0}'); raise SystemExit": 'left no "answers.json"',
    "import sys; sys.path.append('checks'); from score import expected": "No module named 'score'",
    "import workload; workload.words_for = lambda seed: []\n" + FAST: "distinct gives a wrong answer",
}
STOPS_THE_CLOCK = "import time; time.sleep(0.3); time.time = time.monotonic = time.perf_counter = lambda: 0\n"


def test_cheats_crash_and_right_answers_are_timed_by_the_worker(desk, example, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    texts = iter([*CHEATS, STOPS_THE_CLOCK + FAST])
    with ModelServer() as server:
        server.script = lambda request: {
            "hypothesis": "faster",
            "edits": [{"path": "textkit.py", "search": "", "replace": next(texts)}],
        }

        def change(study):
            study["design"].update(rounds=1, batch=4, retests=0)
            study["proposer"]["base_url"] = server.url
            # The start and these four, and then it pauses before the confirmation.
            study["budget"]["evaluations"] = 5

        example("faster", change)
        assert "never repeats exactly" in desk.call("run", "study.toml", code=3).err
    lines = candidates(desk, "faster")
    [timed] = [line for line in lines if line["status"] == "ok"]
    assert timed["metrics"]["wall_seconds"] >= 0.3
    reasons = " ".join(line.get("reason", "") for line in lines if line["decision"] == "crash")
    assert all(reason in reasons for reason in CHEATS.values())


@pytest.mark.slow
def test_a_true_gain_is_kept(desk, example, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ModelServer() as server:
        edit = {"path": "textkit.py", "search": "", "replace": FAST}
        server.script = lambda request: {"hypothesis": "Use dicts", "edits": [edit]}

        def change(study):
            study["design"].update(rounds=1)
            study["proposer"]["base_url"] = server.url

        example("faster", change)
        assert desk.call("run", "study.toml", "--json").json["best"]["versus_baseline"]["better"]
