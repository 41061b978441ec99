"""Notices of a run's end or pause."""

import signal
from base64 import b64decode

import pytest

from support.receiver import HANG
from support.servers import free_port, wait_for
from trialfleet.integrations import webhook as notify

SECRET = "T0KEN-9f27c1"
TINY = {"rounds": 1, "arms": ["memory"]}


@pytest.fixture(autouse=True)
def prompt_tries_and_a_patient_exit(monkeypatch):
    monkeypatch.setattr(notify, "PAUSES_SECONDS", [0] * len(notify.PAUSES_SECONDS))
    monkeypatch.setattr(notify, "EXIT_SECONDS", 60)


def keys(receiver):
    return [post.headers["Idempotency-Key"] for post in receiver.posts]


def test_each_halt_has_a_key_of_its_own_that_every_try_and_every_sender_repeats(desk, receiver):
    desk.set(notify=f"{receiver.url}/hook?token={SECRET}")
    receiver.answers = [503, 429, 200]
    paused = desk.run(design=TINY, budget={"evaluations": 2}, code=3)
    desk.call("wait", "small", code=3)
    assert (
        len(receiver.posts) == 4
        and len({post.body for post in receiver.posts}) == len(set(keys(receiver))) == 1
    )
    first = receiver.posts[0]
    assert (first.path, first.headers["Content-Type"]) == (f"/hook?token={SECRET}", "application/json")
    assert (first.json["event"], first.json["reason"]) == ("run.paused", paused["reason"])

    desk.call("resume", "small", code=3)
    finished = desk.run(design=TINY)
    assert [post.json["state"] for post in receiver.posts[3:]] == ["paused", "paused", "finished"]
    assert len(set(keys(receiver))) == 3
    last = receiver.posts[-1].json
    assert last["id"] == keys(receiver)[-1]
    assert all(last[key] == finished[key] for key in ("run", "best", "verdict", "result_digest", "head"))


@pytest.mark.parametrize(("answer", "tries"), [(500, 7), (404, 1), (302, 1), (307, 1)])
def test_only_a_transient_error_is_retried_and_no_redirect_is_followed(desk, receiver, caplog, answer, tries):
    receiver.answers = [answer]
    desk.run("--notify", f"{receiver.url}/{SECRET}", design=TINY)
    assert [post.path for post in receiver.posts] == [f"/{SECRET}"] * tries
    assert f"answered {answer}" in caplog.text and SECRET not in caplog.text


def test_a_dead_receiver_fails_no_run_and_its_url_is_kept_nowhere(desk, caplog):
    desk.set(notify=f"http://127.0.0.1:{free_port()}/{SECRET}")
    telling = desk.program('print(dict(os.environ)); print(json.dumps({"score": x}))')
    done = desk.call("run", desk.study(evaluator=telling, design={**TINY, "sample": 2, "batch": 1}))
    assert "could not be reached (ConnectionRefusedError)" in caplog.text
    assert "'PWD'" in desk.call("logs", "small").out
    files = [path.read_bytes() for path in desk.folder.rglob("*") if path.is_file()]
    assert SECRET not in done.out + done.err + caplog.text
    assert not any(SECRET.encode() in data for data in files)


def test_a_run_exits_while_a_receiver_still_hangs(desk, receiver, caplog, monkeypatch):
    monkeypatch.setattr(notify, "EXIT_SECONDS", 0.05)
    monkeypatch.setattr(notify, "TRY_SECONDS", 3600)
    receiver.answers = [HANG, 200]
    assert desk.run("--notify", receiver.url, design=TINY)["state"] == "finished"
    assert "was not delivered within" in caplog.text
    wait_for(lambda: receiver.posts)


def test_the_url_reaches_no_log_even_at_the_lowest_level(desk, receiver, caplog):
    caplog.set_level("DEBUG")
    desk.run("--notify", f"{receiver.url}/{SECRET}", design=TINY)
    assert receiver.posts and SECRET not in caplog.text


def test_a_login_in_the_url_is_sent_as_basic_authentication(desk, receiver):
    desk.run("--notify", receiver.url.replace("//", "//me:p%40ss@") + "/a@b", design=TINY)
    (post,) = receiver.posts
    assert (post.path, b64decode(post.headers["Authorization"].split()[1])) == ("/a@b", b"me:p@ss")


@pytest.mark.parametrize("url", ["file:///{}", "ftp://127.0.0.1/{}", "127.0.0.1/{}", "http://127.0.0.1:x/{}"])
def test_only_http_is_taken_and_the_refusal_neither_repeats_the_url_nor_records_a_run(desk, url):
    done = desk.call("run", desk.study(), "--notify", url.format(SECRET), code=2)
    assert "http:// or https://" in done.err and SECRET not in done.err
    assert not (desk.folder / ".trialfleet").exists()


def test_submit_says_where_the_url_goes_and_a_wait_that_times_out_posts_nothing(desk, receiver):
    assert "wait RUN --notify" in desk.call("submit", desk.study(), "--notify", receiver.url, code=2).err
    desk.set(notify=receiver.url)
    desk.call("submit", desk.study())
    desk.call("wait", "small", "--timeout", 0, code=124)
    assert "no notice will be posted" in desk.call("resume", "small").err
    assert not receiver.posts


def test_a_coordinator_goes_on_with_other_runs_while_a_receiver_hangs(desk, receiver):
    receiver.answers = [HANG, 200]
    coordinator = desk.start("coordinator", "--notify", f"{receiver.url}/{SECRET}")
    first = desk.call("submit", desk.study(name="first", design=TINY)).out.strip()
    wait_for(lambda: receiver.posts)
    second = desk.call("submit", desk.study(name="second", design=TINY)).out.strip()
    wait_for(lambda: {post.json["run"] for post in receiver.posts} == {first, second})
    assert SECRET not in coordinator.err


def test_an_interrupted_run_posts_its_pause(desk, receiver):
    desk.shut_gate(after=0)
    process = desk.start("run", desk.study(evaluator=desk.program()), "--notify", receiver.url)
    wait_for(desk.starts)
    process.signal(signal.SIGTERM)
    process.finish(130)
    assert "interrupted" in wait_for(lambda: receiver.posts)[0].json["reason"]
