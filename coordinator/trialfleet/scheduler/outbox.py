"""Attempts that are recorded and not yet sent. They leave once the broker holds the blobs that they need."""

from collections.abc import Callable, Iterable

from trialfleet.scheduler.in_flight import InFlightAttempts
from trialfleet.scheduler.uploader import BlobUploader
from trialfleet_broker.interface import Broker
from trialfleet_core.errors import Refused, Unreachable
from trialfleet_core.protocol.messages import AttemptMessage

_UPLOAD_SECONDS = 0.25
"""How long one call to `flush` goes on uploading. In between, the run loop records results and requests."""
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 30
_ERROR_SHOWN_SECONDS = 15


class Outbox:
    def __init__(
        self, broker: Broker, uploader: BlobUploader, in_flight: InFlightAttempts, clock: Callable[[], float]
    ) -> None:
        self._broker, self._uploader, self._in_flight, self._clock = broker, uploader, in_flight, clock
        self._messages: list[tuple[str, AttemptMessage]] = []
        self._error: str | None = None
        self._backoff_seconds = self._retry_at = 0.0

    @property
    def uploading(self) -> bool:
        """Whether `flush` has more to do at once."""
        return not self._uploader.complete and self._clock() >= self._retry_at

    @property
    def waiting_reason(self) -> str | None:
        if self._error is None and (large := self._uploader.large):
            return f"sending a file of {large.size / 2**20:,.1f} MB to the broker"
        return self._error

    def add(self, messages: Iterable[tuple[str, AttemptMessage]]) -> None:
        self._messages += messages

    def flush(self) -> None:
        """Upload for a moment, and send the messages if that was the last of it. Back off after an error."""
        if self._clock() < self._retry_at:
            return
        try:
            deadline = self._clock() + _UPLOAD_SECONDS
            while not self._uploader.complete and self._clock() < deadline:
                self._uploader.upload_some()
            if self._uploader.complete:
                self._send()
        except Unreachable as error:
            self._backoff_seconds = min(
                2 * self._backoff_seconds or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
            )
            self._retry_at = self._clock() + self._backoff_seconds
            self._error = f"its tasks and their files could not be sent, and will be tried again: {error}"
            if not isinstance(error, Refused):
                raise

    def _send(self) -> None:
        unsent = self._in_flight.unsent
        messages, self._messages = [one for one in self._messages if one[1].attempt in unsent], []
        numbers = {message.attempt for _, message in messages}
        # After most errors a message may have arrived, and sending it again could run its attempt twice.
        # So it counts as sent. If it did not arrive, it is found to be lost, and a new attempt is opened.
        unsent -= numbers
        try:
            if messages:
                self._broker.send(messages)
        except Refused:
            unsent |= numbers
            self._messages = messages
            raise
        # With nothing to send, the last error stays visible until its attempts have had time to be replaced.
        if messages or self._clock() > self._retry_at + _ERROR_SHOWN_SECONDS:
            self._error, self._backoff_seconds = None, 0
