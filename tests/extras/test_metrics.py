"""A coordinator's Prometheus metrics."""

import sys
from urllib.request import urlopen

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.servers import free_port, wait_for
from trialfleet.integrations.prometheus import served_metrics
from trialfleet.ledger.store import Ledger
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.errors import BadInput


def scrape(port):
    with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_metrics_on_loopback_agree_with_the_ledger_and_no_label_names_a_run_or_queue(desk):
    coordinator = desk.start("coordinator", "--workers", 3, "--metrics-port", port := free_port())
    evaluator = {"kind": "table", "file": "table.csv", "queue": "bench7"}
    desk.call("submit", desk.study(evaluator=evaluator))
    desk.call("wait", "small")
    wait_for(lambda: "is finished" in coordinator.err)
    found = scrape(port)
    with desk.history("small") as history:
        evaluating = [one for one in history.attempts if one.phase == "evaluate"]
        assert found["trialfleet_receipts_total",] == len(history.receipts) - 1  # `submit` wrote the first
        assert found["trialfleet_results_total",] == len(history.results)
    assert found["trialfleet_attempts_total", "reported", "evaluate"] == len(evaluating)
    assert found["trialfleet_attempt_seconds_count", "evaluate"] == len(evaluating)
    assert found["trialfleet_evaluations_total",] == 16
    assert (found["trialfleet_runs", "finished"], found["trialfleet_runs", "running"]) == (1, 0)
    assert found["trialfleet_slots", "forecast"] == 3
    assert "small" not in str(found) and "bench7" not in str(found)
    listening = [
        one.laddr for one in psutil.Process(coordinator.pid).net_connections() if one.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", port)]


def test_a_scrape_outlives_the_broker_and_a_taken_port_is_bad_input(desk, redis_server):
    broker, port = RedisBroker(redis_server.url), free_port()
    with Ledger(desk.env["TRIALFLEET_LEDGER"]) as ledger, served_metrics(ledger, broker, "127.0.0.1", port):
        assert scrape(port)["trialfleet_reachable", "broker"] == 1
        redis_server.kill()
        found = scrape(port)
        assert (found["trialfleet_reachable", "broker"], found["trialfleet_reachable", "ledger"]) == (0, 1)
        with (
            pytest.raises(BadInput, match="--metrics-port"),
            served_metrics(ledger, broker, "127.0.0.1", port),
        ):
            pass


def test_without_the_extra_the_flag_says_what_to_install(desk, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "trialfleet.integrations.prometheus")
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    monkeypatch.setattr("logging.Logger.setLevel", lambda *_: None)
    assert "trialfleet[telemetry]" in desk.call("coordinator", "--metrics-port", free_port(), code=2).err
