"""Texts as vectors, so that two prompts which share wording are near each other."""

import re
from collections.abc import Sequence
from itertools import pairwise
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from trialfleet_core.space.options import Value

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S")


def embed(texts: Sequence[Value], width: int) -> NDArray[np.float32]:
    """Signed hashes of the words and word pairs present. A squared distance estimates how many differ."""
    vectors = np.zeros((len(texts), width), np.float32)
    for row, text in enumerate(texts):
        words = _WORD.findall("" if text is None else str(text).casefold())
        terms = {*words, *map(" ".join, pairwise(words))}
        hashes = np.fromiter((crc32(term.encode(errors="replace")) for term in terms), np.uint32, len(terms))
        hashes *= np.uint32(0x9E3779B1)  # CRC is linear, so similar words would collide without this mixing
        counts = np.bincount((hashes >> np.uint32(16)) % (2 * width), minlength=2 * width)
        vectors[row] = counts[:width] - counts[width:]
    return vectors
