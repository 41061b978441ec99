"""Settings: flags first, then `TRIALFLEET_*` variables, then a fleet that `up` runs in this folder."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from trialfleet_core.errors import BadInput

HOME = Path(".trialfleet")
_FLEET, _FLEET_LOCK = HOME / "fleet.json", HOME / "fleet.lock"
_WEB_ADDRESS = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~%@-]+)*/?", re.ASCII)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    ledger: str = Field(f"sqlite:///{HOME}/ledger.db", repr=False)
    broker: str | None = Field(None, repr=False)
    lease_seconds: float = Field(10, ge=0.5, le=3600)
    dashboard_url: str | None = None
    """The address at which people open the dashboard, without a slash at the end."""

    @field_validator("dashboard_url")
    @classmethod
    def _web_address(cls, url: str | None) -> str | None:
        if url is not None and not _WEB_ADDRESS.fullmatch(url):
            raise PydanticCustomError("url", "it must be an address such as https://example.org/trials")
        return url and url.rstrip("/")

    @classmethod
    def given(
        cls,
        ledger: str | None = None,
        broker: str | None = None,
        lease_seconds: float | None = None,
        dashboard_url: str | None = None,
    ) -> Self:
        flags = {
            "ledger": ledger,
            "broker": broker,
            "lease_seconds": lease_seconds,
            "dashboard_url": dashboard_url,
        }
        environment = {name.upper(): value for name, value in os.environ.items() if value}
        variables = {name: environment.get(f"TRIALFLEET_{name.upper()}") for name in flags}
        given = {name: value for name, value in (*variables.items(), *flags.items()) if value is not None}
        try:
            return cls.model_validate(_local_fleet() | given)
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
def folder_defaults(settings: Settings) -> Iterator[None]:
    """Make these settings the defaults in this folder until the block ends or this process dies."""
    HOME.mkdir(exist_ok=True)
    lock = FileLock(_FLEET_LOCK)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise BadInput(
            "a fleet is already up in this folder; submit to it, or stop it with Ctrl-C in its terminal"
        ) from None
    try:
        write_secret(_FLEET, settings.model_dump_json())
        yield
    finally:
        _FLEET.unlink(missing_ok=True)
        lock.release()


def write_secret(path: Path, text: str) -> None:
    """Write the file atomically, and so that only this user can read it."""
    with NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        file.write(text)
    os.replace(file.name, path)


def _local_fleet() -> dict[str, Any]:
    """The settings of the fleet that `up` is running in this folder, if there is one."""
    with suppress(OSError):
        if _FLEET.exists():
            try:
                with FileLock(_FLEET_LOCK, blocking=False):
                    _FLEET.unlink()  # nobody holds the lock, so the fleet that wrote the file is dead
            except Timeout:
                return dict(json.loads(_FLEET.read_bytes()))
    return {}
