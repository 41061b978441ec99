"""The files that an evaluation leaves, as its result lists them. The files themselves are in a store."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trialfleet_core.digests import Json
from trialfleet_core.protocol.plan import Record

MAX_ARTIFACTS = 10_000
"""The most files that one evaluation keeps."""

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


def _inside_its_folder(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")) or "\0" in name:
        raise ValueError(f"{name!r:.200} is not a path inside a folder")
    return name


class Artifact(Record):
    name: Annotated[str, AfterValidator(_inside_its_folder)]
    """Its path in the output folder, with forward slashes."""
    digest: Digest
    bytes: int = Field(ge=0, lt=2**48)
    executable: bool = False


class Artifacts(Record):
    """The files of one evaluation."""

    folder: Digest
    """A random id for their folder in the store. No other evaluation has it, so removing the folder can
    never take a file that a running evaluation has just stored."""
    files: tuple[Artifact, ...]
    store: str | None = None
    """Where the worker put them. Only the coordinator reads this, as a bundle could name any address."""

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def listed(self) -> list[Json]:
        """The field `artifacts` of an export line."""
        return [{"name": file.name, "digest": file.digest, "bytes": file.bytes} for file in self.files]
