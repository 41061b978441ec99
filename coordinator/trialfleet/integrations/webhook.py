"""Posting a run's end or pause to a webhook. Its URL is a secret: nothing here records it or prints it."""

import json
import logging
import threading
import time
from contextlib import suppress
from typing import Self

from pydantic import AnyHttpUrl, ValidationError

from trialfleet.ledger.records import ACTIVE, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput, TrialfleetError

log = logging.getLogger("trialfleet.integrations.webhook")

EXIT_SECONDS = 3.0
"""The longest that a process waits at its exit for notices that are still being delivered."""
TRY_SECONDS = 10.0
PAUSES_SECONDS = (0.25, 0.5, 1, 5, 15, 60)
"""The pause before each retry."""
_TRANSIENT_STATUSES = (408, 409, 425, 429)
_THREAD = "trialfleet-webhook"

# httpx2 logs the URL of each request, and a webhook's URL must stay out of every log.
logging.getLogger("httpx2").addFilter(lambda record: threading.current_thread().name != _THREAD)


def _checked(url: str) -> str:
    try:
        return str(AnyHttpUrl(url))
    except ValidationError:
        raise BadInput("--notify (or TRIALFLEET_NOTIFY) must be a whole http:// or https:// URL") from None


class Notifier:
    """Posts each notice in its own thread, so a slow receiver delays nothing. With no URL it posts none."""

    def __init__(self, url: str | None) -> None:
        self._url = _checked(url) if url else None
        self._delivering: dict[threading.Thread, str] = {}

    @property
    def wanted(self) -> bool:
        return self._url is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for thread, run in self._delivering.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("the notice about %s was not delivered within %g s", run, EXIT_SECONDS)

    def post(self, ledger: Ledger, row: RunRow) -> None:
        """Start to post the run's state, unless it is still active."""
        if self._url is None or row.state in ACTIVE:
            return
        thread = threading.Thread(target=_deliver, args=(self._url, ledger, row), name=_THREAD, daemon=True)
        self._delivering = {other: run for other, run in self._delivering.items() if other.is_alive()}
        self._delivering[thread] = row.id
        thread.start()


def _deliver(url: str, ledger: Ledger, row: RunRow) -> None:
    # An owner halts a run at most once, so the epoch distinguishes one pause from the next.
    key = digest(encode(["notice", ledger.uuid, row.id, row.epoch, row.state]))[:32]
    body = json.dumps({"id": key, **_notice(ledger, row)}).encode()
    for pause in (*PAUSES_SECONDS, None):
        failure, transient = _post(url, body, key)
        if failure is None:
            return
        if pause is None or not transient:
            log.warning("the notice about %s was not delivered: %s", row.id, failure)
            return
        time.sleep(pause)


def _notice(ledger: Ledger, row: RunRow) -> Json:
    """Only a finished run has recorded findings. Computing them for another could delay the exit too long."""
    findings: Json = {}
    if row.state == State.FINISHED:
        with suppress(TrialfleetError):  # a notice without findings is better than none
            findings = History(ledger, row).findings
    return {
        "event": f"run.{row.state}",
        # Chat services interpret markup in this field, so it never holds a program's output.
        "text": f"{row.id} is {row.state}.",
        "run": row.id,
        "state": row.state,
        "reason": row.reason,
        "evaluations": row.evaluations,
        **{key: findings.get(key) for key in ("best", "verdict", "result_digest")},
        "head": row.head,
    }


def _post(url: str, body: bytes, key: str) -> tuple[str | None, bool]:
    """Return what went wrong, if anything, and whether a retry may help. The reply's body is not read."""
    import httpx2  # slow to import, and most commands post nothing

    headers = {"Content-Type": "application/json", "User-Agent": "trialfleet", "Idempotency-Key": key}
    try:
        with httpx2.stream(
            "POST", url, content=body, headers=headers, timeout=TRY_SECONDS, follow_redirects=False
        ) as reply:
            status = reply.status_code
    except Exception as error:  # wrong proxy or certificate settings raise errors of many types
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, OSError):
            cause = cause.__context__
        # Only the type is given, because an error's text can quote the URL.
        return f"the receiver could not be reached ({type(cause).__name__})", True
    if status < 300:
        return None, False
    redirect = ", and redirects are not followed" if status < 400 else ""
    return f"the receiver answered {status}{redirect}", status >= 500 or status in _TRANSIENT_STATUSES
