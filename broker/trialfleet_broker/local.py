"""The broker of embedded mode: dictionaries in this process, and a file lock for the lease."""

import math
import socket
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from trialfleet_broker.interface import Broker, Claim, Generation, Member, WorkerProblem
from trialfleet_broker.queues import create_app, enqueue
from trialfleet_core.protocol.messages import Answer, AttemptMessage, Report, Update


class FileLease:
    def __init__(self, path: Path) -> None:
        self._lock = FileLock(path, thread_local=False)
        self._domain = f"file:{socket.gethostname()}:{path.parent}"

    def hold(self) -> str | None:
        with suppress(Timeout):
            if not self._lock.is_locked:
                self._lock.acquire(blocking=False)
        return self._domain if self._lock.is_locked else None

    def release(self) -> None:
        self._lock.release()


class LocalBroker(Broker):
    """Its workers are threads that live as long as it does, so no claim lapses and no message is lost."""

    embedded = True

    def __init__(self, locks: Path) -> None:
        self.prefix = f"{uuid4().hex}."  # kombu's in-process transport is shared by the whole process
        self.app = create_app(
            "memory://localhost/",
            broker_transport_options={"polling_interval": 0.002},
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=0,
        )
        self._members: dict[str, Member] = {}
        self._locks = locks
        self._changed = threading.Condition()
        self._claims: dict[tuple[str, int], Claim] = {}
        self._queued: dict[tuple[str, int], str] = {}
        self._stopped: dict[str, int] = {}
        self._blobs: dict[str, dict[str, bytes]] = defaultdict(dict)
        self._reports: dict[str, dict[str, Report | Update]] = defaultdict(dict)
        self._answers: dict[str, dict[int, Answer]] = defaultdict(dict)
        self._entries = count()

    def generation(self) -> Generation:
        return Generation(self.prefix, math.inf)

    def members(self) -> list[Member]:
        return list(self._members.values())

    def announce(self, member: Member, seconds: float) -> None:
        self._members[member.name] = member

    def problems(self) -> list[WorkerProblem]:
        return []

    def announce_problem(self, problem: WorkerProblem, seconds: float) -> None:
        """Embedded workers have no peers to leave tasks to, so their problems pause the run instead."""

    def lease(self, scope: str, owner: str, seconds: float) -> FileLease:
        return FileLease(self._locks / f"trialfleet-{sha256(scope.encode()).hexdigest()[:16]}.lock")

    def put(self, scope: str, blobs: Mapping[str, bytes]) -> None:
        self._blobs[scope].update(blobs)

    def send(self, messages: Sequence[tuple[str, AttemptMessage]]) -> None:
        with self._changed:
            for _, message in messages:
                self._claims[message.scope, message.attempt] = Claim.OFFERED
                self._queued[message.scope, message.attempt] = message.id
        enqueue(self.app, [(queue.partition(".")[0], message) for queue, message in messages], self.prefix)

    def queued(self, queue: str) -> Collection[str]:
        with self._changed:
            return set(self._queued.values())

    def claims(self, scope: str, attempts: Sequence[int]) -> list[Claim]:
        return [self._claims.get((scope, attempt), Claim.UNKNOWN) for attempt in attempts]

    def withdraw(self, scope: str, attempt: int) -> bool:
        with self._changed:
            if offered := self._queued.pop((scope, attempt), None) is not None:
                del self._claims[scope, attempt]
            return offered

    def stop(self, scope: str, last: int) -> None:
        self._stopped[scope] = max(last, self._stopped.get(scope, 0))

    def receive(self, scope: str, wait_seconds: float) -> dict[str, Report | Update]:
        with self._changed:
            self._changed.wait_for(lambda: self._reports[scope], wait_seconds)
            return dict(self._reports[scope])

    def answer(self, scope: str, answers: Mapping[int, Answer]) -> None:
        self._answers[scope].update(answers)

    def forget(
        self, scope: str, entries: Collection[str], attempts: Collection[int], blobs: Collection[str]
    ) -> None:
        with self._changed:
            for entry in entries:
                self._reports[scope].pop(entry, None)
            for attempt in attempts:
                self._claims.pop((scope, attempt), None)
                self._answers[scope].pop(attempt, None)
                self._queued.pop((scope, attempt), None)
            for digest in blobs:
                self._blobs[scope].pop(digest, None)

    def clear(self, scope: str) -> None:
        with self._changed:
            self.forget(scope, (), [attempt for within, attempt in self._claims if within == scope], ())
            self._blobs.pop(scope, None)
            self._stopped.pop(scope, None)
            self._answers.pop(scope, None)
            if not self._reports[scope]:
                del self._reports[scope]

    def claim(self, message: AttemptMessage, token: str, worker: str | None = None) -> bool:
        with self._changed:
            wanted = self.renew(message, token)
            if offered := self._queued.pop((message.scope, message.attempt), None) is not None and wanted:
                self._claims[message.scope, message.attempt] = Claim.HELD
            return offered

    def renew(self, message: AttemptMessage, token: str) -> bool:
        return message.attempt > self._stopped.get(message.scope, 0)

    def fetch(self, scope: str, digest: str) -> bytes | None:
        return self._blobs.get(scope, {}).get(digest)

    def publish(self, message: AttemptMessage, report: Report) -> None:
        with self._changed:
            self._claims[message.scope, message.attempt] = Claim.DONE
            self._reports[message.scope][str(next(self._entries))] = report
            self._changed.notify_all()

    def publish_update(self, message: AttemptMessage, update: Update) -> None:
        with self._changed:
            self._reports[message.scope][str(next(self._entries))] = update
            self._changed.notify_all()

    def answer_to(self, message: AttemptMessage) -> Answer | None:
        return self._answers.get(message.scope, {}).get(message.attempt)
