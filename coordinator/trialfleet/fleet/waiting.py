"""Waiting for the ledger and the broker, which may start later than the processes that use them."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from trialfleet_core.errors import Unreachable

if TYPE_CHECKING:
    from trialfleet.ledger.store import Ledger
    from trialfleet_broker.redis import RedisBroker

T = TypeVar("T")

_POLL_SECONDS = 0.5
# An error in connecting to PostgreSQL has no code. These words mean that the server answered, and said no.
_REFUSALS = (
    "password",
    "authentication",
    "does not exist",
    "pg_hba.conf",
    "certificate",
    "permission denied",
)


def await_broker(url: str, say: Callable[[str], None], seconds: float = math.inf) -> "RedisBroker":
    """A wrong password or certificate is an error at once."""
    from trialfleet_broker.redis import RedisBroker

    broker = RedisBroker(url)
    _retried(broker.check, lambda _: True, say, seconds)
    return broker


def await_ledger(location: str, say: Callable[[str], None]) -> "Ledger":
    """A wrong login or database, and any trouble with a SQLite file, is an error at once."""
    from trialfleet.ledger.engines import parse_location
    from trialfleet.ledger.store import Ledger
    from trialfleet_broker.urls import masked

    def may_pass(error: Unreachable) -> bool:
        cause = str(error).removeprefix(f"cannot use the ledger at {masked(location)}").lower()
        connecting = "connect" in cause or "resolve host" in cause
        return is_server and connecting and not any(words in cause for words in _REFUSALS)

    is_server = parse_location(location).get_backend_name() != "sqlite"
    return _retried(lambda: Ledger(location), may_pass, say, math.inf)


def _retried(
    call: Callable[[], T], may_pass: Callable[[Unreachable], bool], say: Callable[[str], None], seconds: float
) -> T:
    deadline, said = time.monotonic() + seconds, False
    while True:
        try:
            return call()
        except Unreachable as error:
            if not may_pass(error) or time.monotonic() > deadline:
                raise
            if not said:
                say(f"Waiting: {error}")
            said = True
            time.sleep(_POLL_SECONDS)
