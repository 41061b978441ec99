"""A coordinator's Prometheus metrics. No label names a run or a worker, so the series stay few."""

from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from trialfleet.fleet.demand import slots_wanted
from trialfleet.ledger.fence import Listener
from trialfleet.ledger.records import Attempt, LedgerWrite, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet_broker.interface import Broker, Member
from trialfleet_core.errors import BadInput, Unreachable
from trialfleet_core.protocol.tasks import POOLS

_BUCKET_SECONDS = (0.01, 0.1, 0.5, 1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


@contextmanager
def served_metrics(ledger: Ledger, broker: Broker, host: str, port: int) -> Iterator[Listener]:
    """Serve `/metrics` until the block ends. Give the listener each write of this coordinator's runs."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_FleetGauges(ledger, broker))
    work = _WorkCounters(registry)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise BadInput(
            f"cannot serve metrics on {host}, port {port}: {error}; change --metrics-port or --metrics-host"
        ) from None
    try:
        yield work.recorded
    finally:
        server.shutdown()
        server.server_close()


class _WorkCounters:
    """Counts what this coordinator commits. A run has one owner, so sums over coordinators are right."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"trialfleet_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"trialfleet_{name}", meaning, ["pool"], registry=registry, buckets=_BUCKET_SECONDS
            )

        self._receipts = counter("receipts", "Phases committed.")
        self._results = counter("results", "Task results recorded, including reused ones.")
        self._attempts = counter("attempts", "Attempts that ended.", "pool", "fate")
        self._task_errors = counter("setbacks", "Tasks that an attempt gave no result for.", "pool", "kind")
        self._evaluations = counter("evaluations", "Evaluations that workers reported having started.")
        self._calls = counter("model_calls", "Calls to models.")
        self._tokens = counter("model_tokens", "Tokens that models read and wrote.", "type")
        self._usd = counter("model_usd", "What models cost, in US dollars.")
        self._queued = histogram("attempt_queued_seconds", "From sending an attempt to its start.")
        self._worked = histogram("attempt_seconds", "From an attempt's start to its end.")

    def recorded(self, changes: LedgerWrite) -> None:
        self._receipts.inc(len(changes.receipts))
        self._results.inc(len(changes.results))
        for attempt in changes.closed:
            self._closed(attempt)

    def _closed(self, attempt: Attempt) -> None:
        pool = next(pool for pool in POOLS if attempt.queue.startswith(pool))
        self._attempts.labels(pool, attempt.state.value).inc()
        for task_error in attempt.task_errors:
            self._task_errors.labels(pool, task_error.kind.value).inc()
        if attempt.started_at and attempt.ended_at:  # by the worker's clock, which may be behind ours
            self._queued.labels(pool).observe(max(attempt.started_at - attempt.sent_at, 0))
            self._worked.labels(pool).observe(max(attempt.ended_at - attempt.started_at, 0))
        if spent := attempt.spent and attempt.spent.measured:
            self._evaluations.inc(spent.evaluations)
            self._calls.inc(spent.model_calls)
            self._tokens.labels("input").inc(spent.input_tokens)
            self._tokens.labels("output").inc(spent.output_tokens)
            self._usd.inc(float(spent.usd))


class _FleetGauges(Collector):
    """The state of the ledger and the broker, read at each scrape."""

    def __init__(self, ledger: Ledger, broker: Broker) -> None:
        self._ledger, self._broker = ledger, broker

    def collect(self) -> Iterator[GaugeMetricFamily]:
        reachable = {"ledger": 0, "broker": 0}
        members: list[Member] = []
        with suppress(Unreachable):
            yield _slots(members := self._broker.members())
            reachable["broker"] = 1
        with suppress(Unreachable):
            yield _runs(rows := self._ledger.runs())
            yield _slots_wanted(rows, members)
            reachable["ledger"] = 1
        yield _gauge("reachable", "1 if the service answered during this scrape.", "service", reachable)


def _runs(rows: list[RunRow]) -> GaugeMetricFamily:
    states = Tally(row.state for row in rows)
    return _gauge("runs", "Runs in the ledger.", "state", {state.value: states[state] for state in State})


def _slots(members: list[Member]) -> GaugeMetricFamily:
    slots = {
        pool: sum(one.slots for one in members if any(q.startswith((pool, "*")) for q in one.queues))
        for pool in POOLS
    }
    return _gauge("slots", "Slots of the live workers that serve a pool.", "pool", slots)


def _slots_wanted(rows: list[RunRow], members: list[Member]) -> GaugeMetricFamily:
    """A queue keeps its series while it has workers, because an autoscaler removes none without a value."""
    served = {queue: 0 for member in members for queue in member.queues if queue != "*"}
    meaning = "Slots that the active runs could keep busy, including those that they have."
    return _gauge("slots_wanted", meaning, "queue", served | slots_wanted(rows))


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"trialfleet_{name}", meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
