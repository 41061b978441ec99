"""The study keys that say where a program runs and what it may use."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import Names, StudySpec
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.sandboxes.interface import Limits, Sandbox

DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
MIN_MEMORY_BYTES = 32 * 2**20
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(?:I?B?)", re.IGNORECASE)


def _bytes(value: object) -> object:
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
        value = int(float(size[1]) * 1024 ** ("KMGT".index(size[2].upper()) + 1))
    if value is not None and not (isinstance(value, int) and 2**20 <= value < 2**60):
        raise ValueError('must be a size of at least 1 MB, with its unit, such as "512MB" or "2GB"')
    return value


Size = Annotated[int | None, BeforeValidator(_bytes)]


class Confinement(Section):
    isolation: str = "process"
    image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    timeout: float = Field(600, gt=0, le=366 * 86400)
    memory: Size = None
    disk: Size = None
    cpus: float | None = Field(None, ge=0.01, le=100_000)
    max_processes: int | None = Field(None, ge=1, le=4_000_000)
    network: bool | None = None
    env: Names = ()
    mounts: Names = ()

    @field_validator("memory")
    @classmethod
    def _at_least_minimum(cls, memory: int | None) -> int | None:
        if memory is not None and memory < MIN_MEMORY_BYTES:
            raise ValueError(f'must be at least "{MIN_MEMORY_BYTES >> 20}MB"')
        return memory

    @field_validator("env", mode="before")
    @classmethod
    def _names_only(cls, names: object) -> object:
        listed = names if isinstance(names, list | tuple) else [names]
        if not all(isinstance(name, str) and name.isascii() and name.isidentifier() for name in listed):
            raise ValueError('must list only names, such as ["HF_TOKEN"]; set their values on the workers')
        return names

    @field_validator("mounts")
    @classmethod
    def _absolute(cls, mounts: tuple[str, ...]) -> tuple[str, ...]:
        for mount in mounts:
            if not os.path.isabs(mount) or os.path.normpath(mount).strip("/") == "" or "\0" in mount:
                raise ValueError(f"has {mount!r}, but each must be an absolute path on the workers, below /")
        return tuple(map(os.path.normpath, mounts))

    @property
    def sandbox(self) -> Sandbox:
        sandbox: Sandbox = find("sandbox", self.isolation)()
        return sandbox

    @property
    def limits(self) -> Limits:
        return Limits(self.timeout, self.memory, self.disk, self.max_processes, self.cpus)

    def check_keys(self, place: str) -> None:
        """Refuse keys that the chosen isolation would silently ignore."""
        try:
            sandbox = self.sandbox
        except BadInput as error:
            raise BadInput(f"[{place}] isolation: {error}") from None
        if sandbox.uses_image and self.image is None:
            raise BadInput(f'[{place}] needs the key "image" for isolation = "{self.isolation}"')
        if self.image is not None and not sandbox.uses_image:
            raise BadInput(f'[{place}] image needs isolation = "podman"')
        if self.network is False and not sandbox.confines:
            raise BadInput(f'[{place}] network = false needs isolation = "bubblewrap" or "podman"')

    def check_worker(self, slot: Slot) -> None:
        """Raise a fatal `Fault` if this worker cannot, or may not, run the program as the study asks."""
        if problem := next(self._problems(slot), None):
            raise Fault(problem, FaultKind.FATAL)

    def _problems(self, slot: Slot) -> Iterator[str]:
        if slot.allow is not None and self.isolation not in slot.allow:
            yield (
                f'this worker does not accept isolation = "{self.isolation}"; start it with '
                f"--allow {self.isolation}, or choose one that it accepts: {', '.join(sorted(slot.allow))}"
            )
        for name in self.env:
            if name not in os.environ:
                yield f"env names {name}, which is not set on this worker; set it where the worker starts"
        for mount in self.mounts:
            if not os.path.exists(mount):
                yield f"mounts names {mount}, which is not on this worker; put the data there"
            if self.sandbox.confines and slot.scratch.resolve().is_relative_to(Path(mount).resolve()):
                yield f"mounts names {mount}, which holds other programs' files; mount a folder inside it"


def secret_variables(study: StudySpec) -> dict[str, bool]:
    """The variables whose values are masked in every program's output.

    A variable maps to true if programs must not inherit it either, which holds for the API keys of the
    study's models. One that is only listed in a plug-in's `env` maps to false.
    """
    tables = list(_tables(study.model_dump(exclude={"options", "metrics"})))
    keys = {name for table in tables if isinstance(name := table.get("api_key_env"), str)}
    if study.gateway is not None or any(table.get("kind") == "llm" for table in tables):
        keys.add(DEFAULT_KEY_VARIABLE)
    lists = [env if isinstance(env := table.get("env"), list | tuple) else [env] for table in tables]
    passed = [name for names in lists for name in names if isinstance(name, str)]
    return dict.fromkeys(passed, False) | dict.fromkeys(keys, True)


def _tables(value: object) -> Iterator[Mapping[str, object]]:
    if isinstance(value, Mapping):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tables(item)
