"""Content addresses and seeds."""

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, TypeVar

Json = dict[str, Any]
T = TypeVar("T")

# This is not RFC 8785, which refuses large integers and writes 1.0 as 1. A program can tell those apart.
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False, check_circular=False)


def encode(value: object) -> bytes:
    """The canonical JSON in which payloads are stored, so that equal values have equal digests."""
    return _ENCODER.encode(value).encode()


def digest(data: bytes) -> str:
    return sha256(data).hexdigest()


def derive_seed(seed: int, purpose: str, *position: object) -> int:
    """31 bits that depend on a seed, a purpose and a position, and on nothing else."""
    return int.from_bytes(sha256(encode([seed, purpose, *position])).digest()[:4]) >> 1


def shuffled(items: Sequence[T], seed: int) -> list[T]:
    """A uniform permutation. It comes from SHA-256, so no library upgrade can change it."""
    order = sorted(range(len(items)), key=lambda index: sha256(b"%d:%d" % (seed, index)).digest())
    return [items[index] for index in order]
