"""One column's cells. Each distinct text is kept, and later parsed, only once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.uint32]


def trim(text: str) -> str:
    return text.strip().replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True, eq=False)
class Cells:
    """`texts[codes[row]]` is a cell's text, stripped of whitespace. `texts` are distinct and all used."""

    texts: Sequence[str]
    codes: Codes

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        """Build from the text of each row."""
        index: dict[str, int] = {}
        codes = np.array([index.setdefault(text, len(index)) for text in texts], np.uint32)
        return cls.trimmed(list(index), codes)

    @classmethod
    def trimmed(cls, texts: Sequence[str], codes: Codes) -> Self:
        """Build from distinct texts, stripping whitespace and normalising line ends, which may merge some."""
        plain = list(map(trim if "\r" in "".join(texts) else str.strip, texts))
        if plain == texts:
            return cls(plain, codes)
        index: dict[str, int] = {}
        merged = np.array([index.setdefault(text, len(index)) for text in plain], np.uint32)
        return cls(list(index), merged[codes])

    @property
    def blank(self) -> NDArray[np.bool_]:
        return np.equal(self.codes, self.texts.index("") if "" in self.texts else len(self.texts))

    def take(self, keep: NDArray[np.bool_]) -> Self:
        used, codes = np.unique(self.codes[keep], return_inverse=True)
        return type(self)([self.texts[code] for code in used.tolist()], codes.astype(np.uint32))

    def rows_with(self, texts: Iterable[str]) -> NDArray[np.bool_]:
        """For each row, whether its cell is one of these."""
        wanted = set(texts)
        return np.fromiter(map(wanted.__contains__, self.texts), np.bool_, len(self.texts))[self.codes]
