"""Redis Sentinel, and a Redis that comes back with old contents."""

import json
import re
import signal
from urllib.request import urlopen

import pytest

from support.sentinel import NAME, PASSWORD, SENTINEL_PASSWORD, replicated_redis
from support.servers import RedisServer, free_port, wait_for
from trialfleet.ledger.records import AttemptState
from trialfleet_broker.interface import Claim
from trialfleet_broker.redis import RedisBroker
from trialfleet_broker.urls import sentinel_url
from trialfleet_core.protocol.messages import AttemptMessage


@pytest.fixture
def redises(tmp_path):
    with replicated_redis(tmp_path) as redises:
        yield redises


def _kill(redises):
    redises.watch()
    redises.primary.kill()


def _freeze(redises):
    redises.watch()
    redises.primary.process.send_signal(signal.SIGSTOP)


def _switch(redises):
    redises.fail_over()


@pytest.mark.parametrize(
    "fault", [_kill, *(pytest.param(fault, marks=pytest.mark.slow) for fault in (_freeze, _switch))]
)
def test_a_replica_that_was_behind_takes_over_and_nothing_runs_twice(scene, fleet, redises, fault):
    fleet.set(broker=redises.url, lease_seconds=5)
    scene.submit()
    fleet.start("coordinator")
    wait_for(lambda: redises.replica.client.llen("evaluate") == 4, "offers to reach the replica")
    redises.fall_behind()
    fleet.start("worker", "--concurrency", 2)
    scene.halfway()  # of the replica's four offers, two are finished and two are running
    fault(redises)
    wait_for(lambda: redises.replica.client.info()["role"] == "master", "the failover")
    fleet.start("worker", "--concurrency", 2)
    scene.finish(repeated=0)
    assert len(scene.attempts(AttemptState.REPORTED)) >= 9
    assert "hunter2" not in "".join(path.read_text() for one in fleet.processes for path in one.paths)


def test_offers_in_a_restored_snapshot_are_void_but_new_ones_count(tmp_path):
    old, other, new = (AttemptMessage("0" * 32, "run", n, "job", "evaluate", None, 9, []) for n in (1, 2, 3))
    with RedisServer("--dir", tmp_path) as server:
        broker = RedisBroker(server.url)
        broker.send([("evaluate", old), ("evaluate", other)])
        generation = broker.generation().id
        server.client.save()
        server.kill()
        server.start()
        assert generation != broker.generation().id == broker.generation().id
        for _ in range(2):
            assert broker.claims(old.scope, [1, 2]) == [Claim.UNKNOWN] * 2
            assert not broker.claim(old, "token") and not broker.withdraw(old.scope, other.attempt)
            broker.send([("evaluate", new)])
        assert broker.claim(new, "token")


def test_a_redis_that_forbids_info_still_works():
    message = AttemptMessage("0" * 32, "run", 1, "job", "evaluate", None, 9, [])
    with RedisServer("--rename-command", "INFO", "") as server:
        broker = RedisBroker(server.url)
        broker.send([("evaluate", message)])
        assert broker.generation().id == broker.generation().id and broker.claim(message, "token")


def test_doctor_accepts_sentinels_and_each_mistake_is_named_without_a_password(desk, redises):
    desk.call("doctor", "--broker", redises.url)
    wrong = {
        f'no master_name "mymaster"; they have: {NAME}': redises.url.replace(f"master_name={NAME}&", ""),
        "sentinel_password=": redises.url.partition("&")[0],
        "invalid username-password": redises.url.replace(PASSWORD, "hunter2"),
        "no Sentinel": f"sentinel://127.0.0.1:{redises.primary.port}?sentinel_password={PASSWORD}",
        "not a Sentinel URL": redises.url.replace("/0", f"/{NAME}"),
        "option other than master_name": f"{redises.url}&service=x",
    }
    for message, url in wrong.items():
        error = desk.call("worker", "--broker", url, code=2).err
        assert re.search(message, error) and "hunter2" not in error


@pytest.mark.parametrize(
    "url", ["sentinel://me:p;w@a,[::1]:7/2", "sentinel://me:p;w@a/2;sentinel://me:p;w@[::1]:7/2;"]
)
def test_sentinels_are_listed_with_commas_or_as_celery_does(url):
    found = sentinel_url(url)
    assert found.sentinels == ["redis://a:26379", "redis://[::1]:7"]
    assert (found.primary, found.master_name) == ("redis://me:p;w@a:26379/2", "mymaster")


@pytest.mark.slow
def test_flower_shows_workers_and_queues_behind_sentinels_and_no_password(fleet, redises):
    def page(path):
        try:
            return urlopen(f"http://127.0.0.1:{port}/{path}").read().decode()
        except OSError:
            return ""

    fleet.set(broker=redises.url)
    fleet.start("flower", "--port", port := free_port())
    fleet.worker(slots=1)
    wait_for(lambda: '"stats"' in page("api/workers") and '"conf"' in page("api/workers"), "the worker")
    assert PASSWORD not in page("api/workers") and SENTINEL_PASSWORD not in page("api/workers")
    redises.fail_over()
    redises.primary.kill()
    wait_for(lambda: page("api/queues/length"), "queue depths from the new primary")
    assert len(json.loads(page("api/queues/length"))["active_queues"]) == 3
