"""Posting a run's end or pause to a webhook. Its URL is a secret: nothing here records it or prints it."""

import json
import logging
import threading
import time
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Self
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes
from urllib.request import HTTPRedirectHandler, Request, build_opener

from pydantic import AnyHttpUrl, ValidationError

from trialfleet.ledger.records import ACTIVE, RunRow, State
from trialfleet.ledger.store import Ledger
from trialfleet.results.history import History
from trialfleet_core.digests import Json, digest, encode
from trialfleet_core.errors import BadInput, TrialfleetError

log = logging.getLogger("trialfleet.integrations.webhook")

EXIT_SECONDS = 3.0
"""The most that a process waits at its end for notices that are still under way."""
TRY_SECONDS = 10.0
PAUSES_SECONDS = (0.25, 0.5, 1, 5, 15, 60)
"""Between one try and the next."""
_MAY_PASS = (408, 409, 425, 429)


@dataclass(frozen=True)
class _Webhook:
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, given: str) -> Self:
        try:
            url = AnyHttpUrl(given)
        except ValidationError:
            raise BadInput(
                "--notify (or TRIALFLEET_NOTIFY) must be a whole http:// or https:// URL"
            ) from None
        headers = {"Content-Type": "application/json", "User-Agent": "trialfleet"}
        if url.username or url.password:
            login = unquote_to_bytes(f"{url.username or ''}:{url.password or ''}")
            headers["Authorization"] = f"Basic {b64encode(login).decode()}"
        scheme, _, host, path = str(url).split("/", 3)
        return cls(f"{scheme}//{host.rpartition('@')[2]}/{path}", headers)


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Notifier:
    """Each notice has a thread, so a slow receiver holds up nothing. With no URL there are no notices."""

    def __init__(self, url: str | None) -> None:
        self._webhook = _Webhook.parse(url) if url else None
        self._under_way: dict[threading.Thread, str] = {}

    @property
    def wanted(self) -> bool:
        return self._webhook is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + EXIT_SECONDS
        for thread, run in self._under_way.items():
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("the notice about %s was not taken within %g s", run, EXIT_SECONDS)

    def post(self, ledger: Ledger, row: RunRow) -> None:
        """Start to post the run's state, unless it is still active."""
        if self._webhook is None or row.state in ACTIVE:
            return
        thread = threading.Thread(target=_deliver, args=(self._webhook, ledger, row), daemon=True)
        self._under_way = {other: run for other, run in self._under_way.items() if other.is_alive()}
        self._under_way[thread] = row.id
        thread.start()


def _deliver(webhook: _Webhook, ledger: Ledger, row: RunRow) -> None:
    # An owner halts a run at most once, so the epoch tells one pause from the next.
    key = digest(encode(["notice", ledger.uuid, row.id, row.epoch, row.state]))[:32]
    body = json.dumps({"id": key, **_notice(ledger, row)}).encode()
    request = Request(webhook.url, body, {**webhook.headers, "Idempotency-Key": key})
    for pause in (*PAUSES_SECONDS, None):
        failure, may_pass = _try(request)
        if failure is None:
            return
        if pause is None or not may_pass:
            log.warning("the notice about %s was not delivered: %s", row.id, failure)
            return
        time.sleep(pause)


def _notice(ledger: Ledger, row: RunRow) -> Json:
    """Findings only if they are recorded: working them out for a large run could outlast the process."""
    findings: Json = {}
    if row.state == State.FINISHED:
        with suppress(TrialfleetError):  # the news matters more than its details
            findings = History(ledger, row).findings
    return {
        "event": f"run.{row.state}",
        "text": f"{row.id} is {row.state}.",  # chat services read markup here, so no program's words
        "run": row.id,
        "state": row.state,
        "reason": row.reason,
        "evaluations": row.evaluations,
        **{key: findings.get(key) for key in ("best", "verdict", "result_digest")},
        "head": row.head,
    }


def _try(request: Request) -> tuple[str | None, bool]:
    """What went wrong, if anything, and whether it may pass. An error's own text can quote the URL."""
    try:
        with build_opener(_NoRedirects).open(request, timeout=TRY_SECONDS):
            return None, False
    except HTTPError as error:
        with error:
            redirect = ", and redirects are not followed" * (error.code < 400)
            return (
                f"the receiver answered {error.code}{redirect}",
                error.code >= 500 or error.code in _MAY_PASS,
            )
    except (OSError, HTTPException, ValueError) as error:
        cause = error.__context__ or error
        return f"the receiver could not be reached ({type(cause).__name__})", True
