"""Columns: one value for each evaluation, held as numbers so that long runs sort and filter quickly."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from os.path import commonprefix
from typing import Self

import numpy as np

from trialfleet.report.scales import Numbers
from trialfleet.report.text import clipped
from trialfleet.results.text import number

_LABEL_CHARACTERS = 60
_TOKEN_CHARACTERS = 100


@dataclass(frozen=True)
class Column:
    key: str
    """Its name in an address, such as "status" or "params.rate"."""
    name: str
    values: Numbers
    """Each row's number, or the index of its text in `levels`. NaN if the row has no value."""
    levels: Sequence[str] | None = None
    """The different texts in order, unless the column holds only numbers."""

    @classmethod
    def of(cls, key: str, name: str, values: Sequence[object]) -> Self:
        kinds = set(map(type, values)) - {type(None)}
        if kinds <= {int, float}:
            return cls(key, name, np.array(values, np.float64))
        texts = values if kinds == {str} else [None if value is None else as_text(value) for value in values]
        levels = sorted(str(text) for text in set(texts) - {None})
        codes: dict[object, int] = {text: code for code, text in enumerate(levels)}
        return cls(key, name, np.array(list(map(codes.get, texts)), np.float64), levels)

    @cached_property
    def labels(self) -> list[str]:
        return short_forms(self.levels or ())

    @cached_property
    def varies(self) -> bool:
        return len(np.unique(self.values)) > 1

    def label(self, value: float) -> str:
        """One of `values`, in a form that fits a cell or an axis."""
        if np.isnan(value):
            return ""
        return number(value) if self.levels is None else self.labels[int(value)]

    def token(self, value: float) -> str:
        """One of `values`, as it stands in an address."""
        if np.isnan(value):
            return ""
        if self.levels is None:
            return repr(float(value)).removesuffix(".0")
        text = self.levels[int(value)]
        plain = 0 < len(text) <= _TOKEN_CHARACTERS and text.isprintable()
        return text if plain else "#" + sha256(ascii(text).encode()).hexdigest()[:12]

    @cached_property
    def codes(self) -> dict[str, int]:
        """The index of each level, by its token."""
        return {self.token(code): code for code in range(len(self.levels or ()))}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def short_forms(texts: Sequence[str], most: int = _LABEL_CHARACTERS) -> list[str]:
    """Short forms of different, sorted texts. They all differ, even if the texts begin alike."""
    labels = []
    for place, text in enumerate(texts):
        if len(text) <= most:
            labels.append(text)
            continue
        neighbours = (*texts[max(place - 1, 0) : place], *texts[place + 1 : place + 2])
        shared = max((len(commonprefix([text, other])) for other in neighbours), default=0)  # noqa: RUF071
        if shared < most * 3 // 4:
            labels.append(clipped(text, most))
        else:
            lead = most // 5
            start = max(text.rfind(" ", shared - lead, shared), shared - lead)
            labels.append(f"{text[:lead]}…{clipped(text[start:], most - lead - 1)}")
    times = Counter(labels)
    return [f"{label} [{place}]" if times[label] > 1 else label for place, label in enumerate(labels, 1)]
