"""The study keys that say where a program runs and what it may use."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from trialfleet_core.errors import BadInput, Fault, FaultKind
from trialfleet_core.study.sections import Names, Section
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.plugins.context import Slot
from trialfleet_workers.plugins.registry import find
from trialfleet_workers.programs.local_paths import LocalPaths
from trialfleet_workers.sandboxes.interface import Limits, Sandbox

DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
MIN_MEMORY_BYTES = 32 * 2**20
_SECRET_NAME = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|(?:API|ACCESS|SECRET)_KEY)$", re.IGNORECASE)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(?:I?B?)", re.IGNORECASE)


def _bytes(value: object) -> object:
    if isinstance(value, str) and (size := _SIZE.fullmatch(value.strip())):
        value = int(float(size[1]) * 1024 ** ("KMGT".index(size[2].upper()) + 1))
    if value is not None and not (isinstance(value, int) and 2**20 <= value < 2**60):
        raise ValueError('must be a size of at least 1 MB, with its unit, such as "512MB" or "2GB"')
    return value


Size = Annotated[int | None, BeforeValidator(_bytes)]


def _variable_text(name: str, value: object) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError(f"needs text or a number as the value of {name}")
    return value if isinstance(value, str) else json.dumps(value)


class Confinement(Section):
    isolation: str = "process"
    image: str | None = Field(None, pattern=r"^\w[\w.:/@-]*$")
    timeout: float = Field(600, gt=0, le=366 * 86400)
    memory: Size = None
    disk: Size = None
    cpus: float | None = Field(None, ge=0.01, le=100_000)
    max_processes: int | None = Field(None, ge=1, le=4_000_000)
    network: bool | None = None
    env: tuple[str | dict[str, str], ...] = ()
    mounts: Names = ()

    @field_validator("memory")
    @classmethod
    def _at_least_minimum(cls, memory: int | None) -> int | None:
        if memory is not None and memory < MIN_MEMORY_BYTES:
            raise ValueError(f'must be at least "{MIN_MEMORY_BYTES >> 20}MB"')
        return memory

    @field_validator("env", mode="before")
    @classmethod
    def _names_and_tables(cls, env: object) -> object:
        """No message quotes what was given, which may be a secret."""
        listed = env if isinstance(env, list | tuple) else [env]
        names = [name for one in listed for name in (one if isinstance(one, Mapping) else [one])]
        if not all(isinstance(name, str) and name.isascii() and name.isidentifier() for name in names):
            raise ValueError(
                'must list only names, such as ["HF_TOKEN"], whose values are set on the workers, or be a '
                'table of values, such as { EPOCHS = "52" }'
            )
        return [
            {name: _variable_text(name, one[name]) for name in sorted(one)}
            if isinstance(one, Mapping)
            else one
            for one in listed
        ]

    @field_validator("mounts")
    @classmethod
    def _below_root_or_study(cls, mounts: tuple[str, ...]) -> tuple[str, ...]:
        for mount in mounts:
            if os.path.normpath(mount).strip("/").split("/")[0] in ("", ".", "..") or "\0" in mount:
                raise ValueError(
                    f"has {mount!r}, but each must be a path inside the folder of the study file, or an "
                    "absolute path on the workers, below /"
                )
        return tuple(map(os.path.normpath, mounts))

    @property
    def passed_variables(self) -> list[str]:
        """The names in `env`, whose values come from the worker."""
        return [one for one in self.env if isinstance(one, str)]

    @property
    def literal_variables(self) -> dict[str, str]:
        return {name: text for one in self.env if isinstance(one, dict) for name, text in one.items()}

    @property
    def relative_mounts(self) -> list[str]:
        """Those that the program finds in its work folder, apart from any that lie within another."""
        names = [PurePath(mount) for mount in self.mounts if not os.path.isabs(mount)]
        return sorted({str(name) for name in names if not set(name.parents).intersection(names)})

    def mounted(self, paths: LocalPaths) -> list[str]:
        """The absolute path of each mount."""
        return [*filter(os.path.isabs, self.mounts), *paths.links.values()]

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

    def secret_literals(self) -> list[str]:
        """The variables in `env` that are given a value, and that are named like a secret."""
        return [name for name in self.literal_variables if _SECRET_NAME.search(name)]

    def check_worker(self, slot: Slot, paths: LocalPaths) -> None:
        """Raise a fatal `Fault` if this worker cannot, or may not, run the program as the study asks."""
        if problem := next(self._problems(slot, paths), None):
            raise Fault(problem, FaultKind.FATAL)

    def _problems(self, slot: Slot, paths: LocalPaths) -> Iterator[str]:
        if slot.allow is not None and self.isolation not in slot.allow:
            yield (
                f'this worker does not accept isolation = "{self.isolation}"; start it with '
                f"--allow {self.isolation}, or choose one that it accepts: {', '.join(sorted(slot.allow))}"
            )
        if paths.cwd and not os.path.isdir(paths.cwd):
            yield f"cwd names {paths.cwd}, which is not a folder on this worker; put the project there"
        if paths.program and not os.path.exists(paths.program):
            yield f"{paths.program} is not on this worker; create the virtual environment there"
        for name in self.passed_variables:
            if name not in os.environ:
                yield f"env names {name}, which is not set on this worker; set it where the worker starts"
        for mount in self.mounted(paths):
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
    if study.gateway is not None or any(table.get("kind") in ("llm", "tools") for table in tables):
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
