"""The reason for a failure: its first line holds the real error, and the rest is a bounded excerpt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.repos import candidates, evolving
from trialfleet_core.errors import Fault
from trialfleet_core.protocol.outcomes import Outcome
from trialfleet_workers.sandboxes.excerpts import MAX_CONTEXT_LENGTH, MAX_HEADLINE_LENGTH, excerpt
from trialfleet_workers.sandboxes.output import Mask, Output

TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 2, in f\n    raise Error("code")\n'
BAR = "\rtrain:  50%|█████     | 5/10 [00:01<00:01,  4.20it/s, loss=0.3]"

# The error that must be found is between « and ».
OUTPUTS = {
    "python": TRACEBACK + "«ValueError: bad rate»\ncleaning up...\n",
    "python, any class": TRACEBACK + "«lab.Diverged: at step 3»\nsaved the log\n",
    "python, chained": f"{TRACEBACK}KeyError: 1\n\nDuring handling of the above exception, another exception "
    f"occurred:\n\n{TRACEBACK}«OSError: no disk»\n",
    "python, destructor": f"{TRACEBACK}«OSError: no disk»\nException ignored in: <f>\n{TRACEBACK}TypeError",
    "python, wrapper": f"«Error: no input»\n{TRACEBACK}CalledProcessError: returned non-zero exit status 1.",
    "python, syntax": '  File "t.py", line 1\n    def f(\n         ^\n«SyntaxError: never closed»\n',
    "torch": TRACEBACK + "«RuntimeError: CUDA error: assert»\nCUDA kernel errors might be reported later.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n",
    "argparse": "usage: t.py [-h]\n«t.py: error: unrecognized arguments: -x»\n",
    "node": "/a.js:1\nthrow Error('code')\n^\n\n«Error: Cannot find module 'x'»\nRequire stack:\n- /a.js\n"
    + "    at Module._load (node:internal/modules/cjs/loader:1038:27)\n" * 30
    + "  code: 'MODULE_NOT_FOUND',\n}\n\nNode.js v20.20.2\n",
    "node, a string": '/c.js:1\nthrow "boom"\n^\n«boom»\n(Use `node --trace-uncaught ...` to show where the '
    "exception was thrown)\n\nNode.js v20.20.2\n",
    "java": 'Exception in thread "main" java.lang.RuntimeException: load failed\n\tat A.main(A.java:1)\n'
    "«Caused by: java.io.IOException: no model»\n\tat A.error(A.java:7)\n\t... 5 more\n",
    "rustc": '«error[E0308]: mismatched types»\n --> q.rs:1:21\n  |\n1 | let error: i32 = "a";\n\n'
    "error: aborting due to 1 previous error\n\nFor more information about this error, try `rustc`.\n",
    "go": "«panic: index out of range»\n\ngoroutine 1 [running]:\nmain.main()\n\t/m.go:5\nexit status 2\n",
    "c++": "terminate called after throwing an instance of 'std::bad_alloc'\n  «what():  std::bad_alloc»\n",
    "make": "«g.c:1:19: error: x undeclared»\ng.c:1:19: note: reported once\nmake: *** [all] Error 1\n",
    "r": "«Error in log(x) : non-numeric argument»\nCalls: f -> g\nIn addition: Warning message:\n"
    "In f() : cannot open file\nExecution halted\n",
    "shell": "+ cat in\n«cat: in: No such file or directory»\n+ rm -r tmp\nremoved the scratch folder\n",
    "plain words": "loading\n«the rate is negative»\nhint: see --help\nCleaning up...\ndone\nsolver v1.2.3\n",
    "git": "«fatal: not a git repository»\nhint: the error may go away if you retry\n",
    "log": "2024-05-01 10:00:00,123 «ERROR no rows»\n2024-05-01 10:00:01,000 INFO upload failed\n"
    "2024-05-01 10:00:02,000 ERROR job failed\n",
    "warning": "«the rate is negative»\nWARNING: retried after ConnectionError: reset\n",
    "measurements": "«cannot save»\ntest error: 0.12\n3 passed, 0 failed\n",
    "progress": f"{BAR * 50}«MemoryError»\n{BAR * 50}\n[=====>    ] 50%\n",
    "long cleanup": "«Error: no GPU»\n" + "deleted a file\n" * 500,
    "json": '«{"error": "out of stock"}»\n{"step": 3}\n',
}


def output_of(text, *secrets):
    output = Output(Mask(secrets))
    output.feed(text.encode())
    return output


@pytest.mark.parametrize("kind", OUTPUTS)
def test_the_headline_is_the_error_and_not_what_follows_it(kind):
    text = OUTPUTS[kind]
    error = text[text.index("«") + 1 : text.index("»")]
    assert excerpt(output_of(text.replace("«", "").replace("»", ""))).headline == error


@pytest.mark.parametrize(
    ("text", "headline"),
    [
        ("\nthread 'main' (32) panicked at r.rs:1:7:\nno data\nnote: run with `RUST_BACKTRACE=1`\n",
         "thread 'main' panicked at r.rs:1:7: no data"),
        ("Error in f(x) : \n  singular matrix\nExecution halted\n", "Error in f(x) : singular matrix"),
        ("\x1b[1;31merror\x1b[0m: no\0 data\r\n\x1b[2K\x1b]0;title\x07\r\n", "error: no data"),
        ("error: hun\x1b[31mter2\x1b[0m was refused", "error: ******* was refused"),
    ],
)  # fmt: skip
def test_a_headline_is_one_clean_line(text, headline):
    assert excerpt(output_of(text, "hunter2")).headline == headline


@given(st.lists(st.sampled_from([*OUTPUTS.values(), "QZQZQZQZ", "x" * 145, "\r", "\n", ":", "\x1b", "\0"])))
def test_any_excerpt_is_bounded_and_holds_no_part_of_a_secret(pieces):
    found = excerpt(output_of("".join(pieces), "QZQZQZQZ"))
    assert len(found.headline) <= MAX_HEADLINE_LENGTH and sum(map(len, found.context)) <= MAX_CONTEXT_LENGTH
    for line in (found.headline, *found.context):
        assert "QZ" not in line and line.replace("\t", "").isprintable()


@pytest.mark.parametrize("isolation", ["process", "bubblewrap", "podman"])
def test_a_traceback_gives_the_same_reason_in_every_sandbox(bound, isolation):
    source = "import atexit\natexit.register(print, 'cleaning up...')\ndef f(x): raise ValueError(__file__)"
    reason = bound(function="train:f", write={"train.py": source}, isolation=isolation)().reason
    assert reason.splitlines()[:2] == ["the program exited with 1: ValueError: train.py", "standard error:"]
    assert 'File "train.py", line 3, in f' in reason and "raise" not in reason


@pytest.mark.parametrize(
    ("script", "first"),
    [
        ("echo 'Error: no data'; echo cleaning up... >&2; exit 1", "exited with 1: Error: no data"),
        ("echo the rate is negative; exit 2", "exited with 2: the rate is negative"),
        ("echo epoch 3; echo the rate is negative >&2; exit 2", "exited with 2: the rate is negative"),
        ("echo epoch 3; kill -SEGV $$", "was ended by SIGSEGV"),
        ("echo 'Error: no data' >&2; echo finished", "printed an error: Error: no data"),
        ("echo 'Error: no data' >&2", "with a JSON object: Error: no data"),
    ],
)
def test_the_first_line_comes_from_whichever_stream_has_the_error(bound, script, first):
    assert bound(script)().reason.splitlines()[0].endswith(first)


def test_an_error_that_is_not_recognised_is_still_in_the_excerpt(bound):
    reason = bound("echo the rate is negative; seq 9999 >&2; exit 1")().reason
    assert "standard output:\n  the rate is negative" in reason and len(reason) < 200


def test_a_retry_quotes_the_error_on_one_line(bound):
    with pytest.raises(Fault, match=r"another attempt: Error: no server$"):
        bound("echo 'Error: no server'; echo cleaning up; exit 75")()


def test_a_missing_metric_lists_the_keys_that_were_returned(bound):
    expected = 'the metric "score" is missing; the keys returned were "Scores", "n"; did you mean "Scores"?'
    assert bound("""echo '{"n": 2, "Scores": 1}'""")().reason == expected
    source = "def f(x): return {'n': 2, 'Scores': 1}"
    assert bound(function="train:f", write={"train.py": source})().reason == expected


def test_the_list_of_keys_is_bounded_and_never_suggests_another_metric():
    reason = Outcome.measured({f"{n}\n" * 999: 1 for n in range(500)}, ["score"]).reason
    assert reason.endswith("and 480 more") and len(reason) < 2000 and "\n" not in reason
    assert Outcome.measured({"loss1": 1}, ["loss1", "loss2"]).reason.endswith('returned were "loss1"')


def test_keys_reveal_neither_secrets_nor_sealed_files(bound, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2" * 20)
    assert "hunter" not in bound("""echo "{\\"$TOKEN\\": 1}" """, env=["TOKEN"])().reason
    keys = {"sealed": "held", "isolation": "bubblewrap", "tables": {"design": {"confirm": {}}}}
    evaluate = bound("""echo "{\\"$(cat held)\\": 1}" """, write={"held": "answer"}, **keys)
    assert evaluate("sealed").reason == 'the metric "score" is missing'


def test_a_proposers_crash_and_an_openevolve_candidates_failure_are_explained(desk):
    agent = "print('Error: no idea') or sys.exit('cleaning up') if turn else save(value=2)"
    check = "def evaluate(path): return {'scores' if '2' in open(path).read() else 'score': 1}"
    study = evolving(desk, agent, files={"evaluator.py": check}, design={"rounds": 2})
    study["evaluator"] = {"kind": "openevolve", "isolation": "bubblewrap"}
    desk.study(**study)
    desk.call("run", "study.toml", code=3)
    failed, crashed = candidates(desk, "small")
    assert failed["reason"].endswith('the keys returned were "scores"; did you mean "scores"?')
    assert crashed["why"].splitlines()[0].endswith("the program exited with 1: Error: no idea")
