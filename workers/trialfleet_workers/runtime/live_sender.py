"""Sending an attempt's live records to the coordinator, and fetching its answers."""

import threading
import time
from contextlib import suppress

from trialfleet_broker.interface import Broker
from trialfleet_core.errors import Unreachable
from trialfleet_core.protocol.messages import AttemptMessage, Update
from trialfleet_workers.plugins.live import LiveChannel
from trialfleet_workers.runtime.tracing import trace_agent

_IDLE_SECONDS = 0.4
"""Records that need no answer are collected for this long, since each update costs a write to the ledger."""
_FIRST_POLL_SECONDS = 0.001
_SLOWEST_POLL_SECONDS = 0.1


class LiveSender:
    """Its thread starts with the first record, so a task that reports nothing costs nothing."""

    def __init__(self, broker: Broker, message: AttemptMessage) -> None:
        self._broker, self._message = broker, message
        self.channel = LiveChannel(self._on_record if message.live else None)
        self._sent = 0
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._urgent = threading.Event()
        self._started = self._closed = False

    def flush(self) -> None:
        with self._sending:
            while self._message.live and (records := self.channel.batch(self._sent)):
                update = Update(self._message.attempt, self._sent, records)
                self._broker.publish_update(self._message, update)
                trace_agent(self._message, update)
                self._sent += len(records)

    def send_all_again(self) -> None:
        with self._sending:
            self._sent = 0

    def close(self) -> None:
        self._closed = True
        self._urgent.set()

    def _on_record(self) -> None:
        if self.channel.awaits_answer:
            self._urgent.set()
        with self._starting:
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="trialfleet-live", daemon=True).start()

    def _run(self) -> None:
        poll_seconds = _FIRST_POLL_SECONDS
        while not self._closed:
            self._urgent.clear()
            with suppress(Unreachable):
                self.flush()
                if self.channel.was_judged and (answer := self._broker.answer_to(self._message)):
                    self.channel.answer(*answer)
            if self.channel.awaits_answer:
                time.sleep(poll_seconds)
                poll_seconds = min(1.3 * poll_seconds, _SLOWEST_POLL_SECONDS)
            elif not self._closed:
                poll_seconds = _FIRST_POLL_SECONDS
                self._urgent.wait(_IDLE_SECONDS)
