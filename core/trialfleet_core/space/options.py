"""Options: sets of parameter values, one at a time and as columns."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import repeat
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.digests import Json, encode

Value = str | int | float | bool | list[Any] | None
Params = Mapping[str, Value]


def fold(name: str) -> str:
    """A column's name with case and padding removed. Names that fold alike are the same name."""
    return " ".join(name.split()).casefold()


def spelling(value: Value) -> bytes:
    """The bytes that identify a value. As in a spreadsheet 1 equals 1.0, but neither equals "1" or true."""
    if isinstance(value, float):
        return b"%d" % value if value.is_integer() else float.__repr__(value).encode()
    if isinstance(value, list):
        return b"[%b]" % b",".join(map(spelling, value))
    return encode(value)


def option_id(params: Params) -> str:
    """Sixteen hex digits derived from the values, whatever the order or case of their names."""
    named = sorted((fold(name), spelling(value)) for name, value in params.items())
    return sha256(b"".join(encode(name) + value + b"," for name, value in named)).hexdigest()[:16]


@dataclass(frozen=True)
class Option:
    """A value for each active parameter, and the id that is derived from the values."""

    id: str
    params: Params

    @classmethod
    def of(cls, params: Params) -> Self:
        return cls(option_id(params), params)


@dataclass(frozen=True)
class Range:
    """The numbers that a parameter may take, when they are not listed."""

    min: float
    max: float
    log: bool = False
    integer: bool = False
    step: float | None = None

    def to_json(self) -> Json:
        """It is part of run ids, so a new field must be left out while it has its default."""
        return {"min": self.min, "max": self.max, "log": self.log, "integer": self.integer, "step": self.step}


@dataclass(frozen=True)
class Column:
    """One parameter.

    `levels` are its distinct values, in an order that depends on the values alone: `None` (missing)
    first, and numbers ascending. For a range they are only the values that were drawn.
    `descriptors`, if any, hold a row of numbers for each level of a category.
    In a catalogue, a parameter with a condition has one more level at the end: see `inactive_code`.
    """

    name: str
    kind: Literal["number", "category", "text"]
    levels: tuple[Value, ...]
    range: Range | None = None
    descriptors: tuple[tuple[float, ...], ...] | None = None
    when: Json | None = None
    """Its condition: for each parameter that it depends on, a list of values, or "min" and "max"."""
    inactive_code: int | None = None
    """The index of a level, `None`, which stands for the parameter being absent from an option."""

    def with_inactive_level(self) -> Self:
        """The column as a catalogue has it. The new level's descriptors are the mean of the others'."""
        if not self.when:
            return self
        rows = self.descriptors and (
            *self.descriptors,
            tuple(map(fmean, zip(*self.descriptors, strict=True))),
        )
        return replace(self, levels=(*self.levels, None), descriptors=rows, inactive_code=len(self.levels))

    def without_inactive_level(self) -> Self:
        if self.inactive_code is None:
            return self
        rows = self.descriptors and self.descriptors[:-1]
        return replace(self, levels=self.levels[:-1], descriptors=rows, inactive_code=None)

    def to_json(self) -> Json:
        """It is part of run ids, so a new field must be left out while it has its default."""
        conditional = {"when": self.when, "inactive_code": self.inactive_code} if self.when else {}
        return {
            "name": self.name,
            "kind": self.kind,
            "levels": self.levels,
            "range": self.range and self.range.to_json(),
            "descriptors": self.descriptors,
            **conditional,
        }

    @classmethod
    def from_json(cls, data: Json) -> Self:
        return cls(
            data["name"],
            data["kind"],
            tuple(data["levels"]),
            data["range"] and Range(**data["range"]),
            data["descriptors"] and tuple(map(tuple, data["descriptors"])),
            data.get("when"),
            data.get("inactive_code"),
        )


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Listed options. `codes[row, c]` indexes `columns[c].levels`, and `ids[row]` is the option's id."""

    columns: tuple[Column, ...]
    codes: NDArray[np.uint32]
    ids: NDArray[np.uint64]

    @classmethod
    def build(cls, columns: Sequence[Column], codes: NDArray[np.integer]) -> Self:
        """Drop repeated rows, and order columns by name and rows by id, so no order in a file matters."""
        order = sorted(range(len(columns)), key=lambda index: fold(columns[index].name))
        ordered = tuple(columns[index] for index in order)
        codes = codes[:, order]
        ids, first = np.unique(row_ids(ordered, codes), return_index=True)
        return cls(ordered, codes[first].astype(np.uint32), ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Option]:
        for number, codes in zip(self.ids.tolist(), self.codes.tolist(), strict=True):
            values = {
                column.name: column.levels[code]
                for column, code in zip(self.columns, codes, strict=True)
                if code != column.inactive_code
            }
            yield Option(f"{number:016x}", values)

    def take(self, rows: Sequence[int] | NDArray[np.integer]) -> Self:
        """These rows, in this order. Columns keep all their levels."""
        index = np.asarray(rows, dtype=np.intp)
        return type(self)(self.columns, self.codes[index], self.ids[index])

    def rows_without(self, ids: Sequence[str]) -> NDArray[np.intp]:
        unwanted = np.fromiter(map(int, ids, repeat(16)), np.uint64)
        return np.flatnonzero(~np.isin(self.ids, unwanted))

    def tie_break_keys(self, seed: int) -> NDArray[np.uint64]:
        """A seeded hash of each option's id (SplitMix64), to break ties without regard to row order."""
        mixed = self.ids + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
        mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        keys: NDArray[np.uint64] = mixed ^ (mixed >> np.uint64(31))
        return keys

    lots = tie_break_keys  # an alias that plug-ins may use

    def encode(self) -> bytes:
        narrow = np.min_scalar_type(max(len(column.levels) for column in self.columns)).newbyteorder("<")
        return encode(
            {
                "columns": [column.to_json() for column in self.columns],
                "width": narrow.itemsize,
                "codes": b64encode(self.codes.astype(narrow).tobytes()).decode(),
                "ids": b64encode(self.ids.astype(">u8").tobytes()).decode(),
            }
        )

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        data = json.loads(payload)
        columns = tuple(map(Column.from_json, data["columns"]))
        codes = np.frombuffer(b64decode(data["codes"]), f"<u{data['width']}").reshape(-1, len(columns))
        ids = np.frombuffer(b64decode(data["ids"]), ">u8")
        return cls(columns, codes.astype(np.uint32), ids.astype(np.uint64))


def row_ids(columns: Sequence[Column], codes: NDArray[np.integer]) -> NDArray[np.uint64]:
    """`option_id` of every row at once, as numbers. Each level is spelled only once."""
    parts = []
    for index in sorted(range(len(columns)), key=lambda index: fold(columns[index].name)):
        name = encode(fold(columns[index].name))
        spelled = [name + spelling(level) + b"," for level in columns[index].levels]
        if (inactive := columns[index].inactive_code) is not None:
            spelled[inactive] = b""
        parts.append(map(spelled.__getitem__, codes[:, index].tolist()))
    hashes = b"".join([sha256(b"".join(row)).digest()[:8] for row in zip(*parts, strict=True)])
    return np.frombuffer(hashes, ">u8").astype(np.uint64)
