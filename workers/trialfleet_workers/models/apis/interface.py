"""What differs between the APIs of model servers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_core import from_json, to_json

from trialfleet_core.digests import Json, encode
from trialfleet_workers.models.settings import ModelSettings, Tokens

MAX_REPORTED_TOKENS = 10**10


@dataclass(frozen=True)
class Event:
    """A server-sent event. `data` is the parsed JSON, or the text if it is not JSON."""

    data: Any
    name: str = ""

    @classmethod
    def named(cls, name: str, **fields: object) -> "Event":
        return cls({"type": name, **fields}, name)

    @property
    def fields(self) -> Json:
        return as_object(self.data)

    def encode(self) -> bytes:
        data = self.data.encode() if isinstance(self.data, str) else to_json(self.data)
        lines = [b"event: " + self.name.encode()] if self.name else []
        return b"\n".join([*lines, *(b"data: " + line for line in data.split(b"\n")), b"", b""])


class Api(ABC):
    """A server chooses what is in a reply or an event, so no method may rely on their form."""

    path: ClassVar[str]
    """Relative to the server's base address."""
    stream_parameters: ClassVar[Json] = {"stream": True}

    @abstractmethod
    def request(self, settings: ModelSettings, parameters: Json, seed: int) -> Json:
        """The body to send. `parameters` override the settings, but can only lower the output limit."""

    @abstractmethod
    def is_finished(self, reply: Json) -> bool:
        """Whether the body is a whole reply, and not an error."""

    @abstractmethod
    def tokens(self, usage: Json) -> Tokens | None:
        """Read a reply's `usage`. A server that reports a prompt of zero tokens has not counted."""

    @abstractmethod
    def is_last(self, event: Event) -> bool:
        """Whether the event ends a stream."""

    @abstractmethod
    def assemble(self, events: Sequence[Event]) -> Json | None:
        """The reply or error that a stream adds up to, or `None` if it broke off."""

    @abstractmethod
    def events(self, reply: Json) -> Iterator[Event]:
        """A finished reply as a stream."""


def count(usage: Json, *path: str) -> int | None:
    """The number of tokens under these nested keys, if it is plausible."""
    value: Any = usage
    for key in path:
        value = as_object(value).get(key)
    return value if type(value) is int and 0 <= value <= MAX_REPORTED_TOKENS else None


def openai_tokens(usage: Json, input_key: str, output_key: str) -> Tokens | None:
    """In both of OpenAI's APIs, cached tokens are part of the input, and reasoning tokens of the output."""
    read, written = count(usage, input_key), count(usage, output_key)
    if not read or written is None:
        return None
    # Some servers include reasoning tokens only in the total, and charge them as output.
    written = max(written, (count(usage, "total_tokens") or 0) - read)
    details = f"{input_key}_details"
    cached = min(count(usage, details, "cached_tokens") or count(usage, "prompt_cache_hit_tokens") or 0, read)
    cache_write = min(count(usage, details, "cache_write_tokens") or 0, read - cached)
    reasoning = min(count(usage, f"{output_key}_details", "reasoning_tokens") or 0, written)
    return Tokens(read, written, cached, cache_write, reasoning)


def read_json(data: bytes) -> Any:
    """Parse JSON. Raise `ValueError` unless it can be stored: finite, of bounded depth, valid Unicode."""
    value = from_json(data, allow_inf_nan=False)
    encode(value)
    return value


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
