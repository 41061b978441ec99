"""Blobs and reports that are too large for one command, or for the whole of Redis."""

import threading
from random import Random

import pytest

from support.scene import broker_keys
from support.servers import wait_for
from trialfleet.ledger.store import Ledger
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import PIECE_BYTES
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.runtime.blobs import BlobCache
from trialfleet_workers.runtime.consumer import TaskConsumer

MB = 2**20
MESSAGE = AttemptMessage("0" * 32, "run", 1, "job", "evaluate", None, 600, [])
SCOPE = MESSAGE.scope


@pytest.fixture
def broker(redis_server):
    """Its Redis takes no command above 1 MB, as a slow link takes none that outlasts the timeout."""
    for setting in ("proto-max-bulk-len", "client-query-buffer-limit"):
        redis_server.client.config_set(setting, MB)
    return RedisBroker(redis_server.url)


@pytest.mark.parametrize("size", [PIECE_BYTES + 1, 3 * PIECE_BYTES, 3 * MB])
def test_a_large_blob_can_be_fetched_only_when_it_is_whole_and_is_deleted_whole(broker, redis_server, size):
    blob, offset = Random(size).randbytes(size), 0
    while offset < size:
        assert broker.fetch(SCOPE, "digest") is None
        offset = broker.put_piece(SCOPE, "digest", blob, offset)
    assert broker.fetch(SCOPE, "digest") == blob
    broker.forget(SCOPE, [], [], ["digest"])
    assert not broker_keys(redis_server)


def test_a_large_report_arrives_whole_and_leaves_nothing_behind(broker, redis_server):
    blobs = {"large": Random(1).randbytes(3 * MB), "small": b"x", "empty": b""}
    report = Report(1, "host", 1.5, results={"key": "y" * 2 * MB}, blobs=blobs)
    broker.publish(MESSAGE, report)
    received = broker.receive(SCOPE, 0)
    assert list(received.values()) == [report]
    broker.forget(SCOPE, list(received), [1], [])
    broker.clear(SCOPE)
    assert not broker_keys(redis_server)


def test_a_file_that_redis_has_no_room_for_is_the_waiting_reason_and_costs_nothing(
    fleet, broker, redis_server
):
    (fleet.folder / "data").write_bytes(Random(1).randbytes(8 * MB))
    redis_server.client.config_set("maxmemory", 6 * MB)
    fleet.start("coordinator")
    fleet.start("worker", "--concurrency", 1)
    evaluator = fleet.program(files=["bench.py", "data"])
    study = fleet.study(evaluator=evaluator, design={"sample": 1, "rounds": 0}, budget={"evaluations": 1})
    run = fleet.call("submit", study).out.strip()
    wait_for(lambda: "raise its maxmemory" in (fleet.row(run).waiting or ""), "the run to say why it waits")
    wait_for(lambda: redis_server.client.info("memory")["used_memory"] < 4 * MB, "the pieces to be deleted")
    redis_server.client.config_set("maxmemory", 0)
    fleet.call("wait", run, "--timeout", 60)
    with fleet.history(run) as history:
        assert len(history.attempts) == 1


def test_a_report_that_redis_has_no_room_for_is_kept_and_the_cause_is_shown(broker, redis_server, tmp_path):
    report = Report(1, "host", 1.5, blobs={"large": bytes(8 * MB)})

    class OneReport:
        host = "host"

        def run(self, *_):
            return report

    redis_server.client.config_set("maxmemory", 6 * MB)
    broker.send([("evaluate", MESSAGE)])
    broker.admit(SCOPE, 1, ["host"])
    consumer = TaskConsumer(broker, OneReport(), Slot(tmp_path))
    threading.Thread(target=consumer.handle, args=[MESSAGE], daemon=True).start()
    try:
        (problem,) = wait_for(broker.problems)
        assert problem.run == "run" and "raise its maxmemory" in problem.problem
        redis_server.client.config_set("maxmemory", 0)
        assert list(wait_for(lambda: broker.receive(SCOPE, 0)).values()) == [report]
    finally:
        consumer.close()
    assert sum(b":report-" in key for key in broker_keys(redis_server)) == 1


def test_payloads_that_overflow_the_cache_can_be_read_before_they_are_written(tmp_path):
    payloads = {str(number): b"%d" % number for number in range(20)}
    with Ledger(f"sqlite:///{tmp_path}/ledger.db") as ledger:
        uploader = BlobUploader(ledger, None, "scope", BlobCache(None, ram_bytes=0))
        assert uploader.unrecorded(payloads) == payloads
        assert {name: uploader.read(name) for name in payloads} == payloads
