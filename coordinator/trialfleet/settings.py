"""Settings: flags first, then `TRIALFLEET_*` variables, then a fleet that `up` runs in this folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from trialfleet_core.errors import BadInput

HOME = Path(".trialfleet")
_FLEET_URL, _FLEET_LOCK = HOME / "fleet.url", HOME / "fleet.lock"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRIALFLEET_", env_ignore_empty=True, frozen=True)

    ledger: str = Field(f"sqlite:///{HOME}/ledger.db", repr=False)
    broker: str | None = Field(default_factory=lambda: _local_fleet(), repr=False)
    lease_seconds: float = Field(10, ge=0.5, le=3600)

    @classmethod
    def given(
        cls, ledger: str | None = None, broker: str | None = None, lease_seconds: float | None = None
    ) -> Self:
        flags = {"ledger": ledger, "broker": broker, "lease_seconds": lease_seconds}
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})  # type: ignore[arg-type]
        except ValidationError as error:
            first = error.errors()[0]
            raise BadInput(
                f"the setting {str(first['loc'][0]).upper()} is wrong: {first['msg'].lower()}"
            ) from None

    def require_broker(self) -> str:
        if not self.broker:
            raise BadInput(
                "no broker is set; give --broker or TRIALFLEET_BROKER a Redis URL, "
                "or start a fleet in this folder with `trialfleet up`"
            )
        return self.broker


def default_slots() -> int:
    return min(os.cpu_count() or 1, 8)


@contextmanager
def advertised(broker: str) -> Iterator[None]:
    """Make `broker` the default in this folder while the block, and this process, last."""
    HOME.mkdir(exist_ok=True)
    lock = FileLock(_FLEET_LOCK)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise BadInput("a fleet is already up in this folder") from None
    try:
        _FLEET_URL.touch(0o600)
        _FLEET_URL.write_text(broker)
        yield
    finally:
        _FLEET_URL.unlink(missing_ok=True)
        lock.release()


def _local_fleet() -> str | None:
    with suppress(OSError):
        url = _FLEET_URL.read_text()
        try:
            with FileLock(_FLEET_LOCK, blocking=False):
                _FLEET_URL.unlink()  # its fleet was killed
        except Timeout:
            return url or None
    return None
