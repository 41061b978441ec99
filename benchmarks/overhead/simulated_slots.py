"""Many slots in one process: python -m benchmarks.overhead.simulated_slots SLOTS MEDIAN_SECONDS

They take real messages from the queue, claim and renew them, and report after a log-normal time. They start
no program. So a coordinator, its ledger and Redis get the load of a large fleet without its machines.
"""

import base64
import heapq
import json
import math
import os
import random
import sys
import time

import redis

from trialfleet_broker.interface import Member
from trialfleet_broker.redis import RedisBroker
from trialfleet_core.digests import encode
from trialfleet_core.protocol.messages import AttemptMessage, Report
from trialfleet_core.protocol.usage import Usage

_TOKEN, _POLL_SECONDS, _RENEW_SECONDS = "simulated", 0.02, 2


def _report(message: AttemptMessage, started: float, seconds: float) -> Report:
    """The score is that of `trial.awk`."""
    [task] = message.tasks
    values = enumerate(task.args["params"].values(), 3)
    score = sum(0.1 * math.cos(12 * value) - (value - index / 9) ** 2 for index, value in values)
    result = {"status": "ok", "metrics": {"score": score}, "other_values": {"slept": seconds}}
    results = {task.key: encode(result).decode()}
    return Report(message.attempt, _TOKEN, started, started + seconds, results, spent=Usage(evaluations=1))


def serve(slots: int, median_seconds: float) -> None:
    url, rng = os.environ["TRIALFLEET_BROKER"], random.Random(0)
    broker, client = RedisBroker(url), redis.Redis.from_url(url, protocol=2)
    running: list[tuple[float, str, AttemptMessage, Report]] = []
    renew_at = 0.0
    while True:
        if (now := time.time()) >= renew_at:
            renew_at = now + _RENEW_SECONDS
            broker.announce(Member(_TOKEN, ["evaluate"], slots), 30)
            for index, (_, name, message, report) in enumerate(running):
                if not broker.renew(message, _TOKEN):  # its run was cancelled
                    running[index] = now, name, message, Report(message.attempt, _TOKEN, report.started, now)
            heapq.heapify(running)
        while running and running[0][0] <= now:
            broker.publish(*heapq.heappop(running)[2:])
        for envelope in (len(running) < slots and client.rpop("evaluate", slots - len(running))) or ():
            (text,), *_ = json.loads(base64.b64decode(json.loads(envelope)["body"]))
            if broker.claim(message := AttemptMessage.decode(text), _TOKEN):
                report = _report(message, time.time(), median_seconds * rng.lognormvariate(0, 0.8))
                heapq.heappush(running, (report.ended, message.id, message, report))
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    serve(int(sys.argv[1]), float(sys.argv[2]))
