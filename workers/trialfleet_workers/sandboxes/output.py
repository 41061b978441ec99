"""Capturing a program's output in a bounded amount of RAM, however much it prints."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping

MAX_OUTPUT_BYTES = 2**30
MAX_LINE_BYTES = 16 * 2**20
KEPT_BYTES = 32 * 2**10
SHORTEST_SECRET = 4  # Masking a value such as "1" would ruin a log and hide nothing.

_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\(B)")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029]")


def without_escapes(data: bytes) -> bytes:
    """Remove colour codes and other terminal escape sequences."""
    return _ESCAPE.sub(b"", data)


class Mask:
    """Replaces each secret with asterisks of the same length, also where JSON or Python has escaped it."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        spellings = {
            os.fsencode(spelling)
            for secret in map(str.strip, secrets)
            if len(secret) >= SHORTEST_SECRET
            for spelling in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])
        }
        self._spellings = sorted(spellings, key=len, reverse=True)
        self.longest = max(map(len, spellings), default=0)

    def data(self, data: bytes) -> bytes:
        for spelling in self._spellings:
            data = data.replace(spelling, b"*" * len(spelling))
        return data

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace")


class Output:
    """One output stream: its start, its end, its last non-blank line and each pattern's last match."""

    def __init__(
        self,
        mask: Mask | None = None,
        patterns: Mapping[str, re.Pattern[str]] | None = None,
        max_line_bytes: int = MAX_LINE_BYTES,
        on_lines: Callable[[bytes], None] | None = None,
    ) -> None:
        """`on_lines` is given whole lines, not masked, as they arrive."""
        self.from_terminal = False
        """If so, the program may have coloured what it prints, and the colours are ignored."""
        self._on_lines = on_lines
        self.size = 0
        self.matches: dict[str, str] = {}
        self.last_line = b""
        """The last non-blank line, not masked. It is truncated just past `max_line_bytes`."""
        self.max_line_bytes = max_line_bytes
        self._mask = mask or Mask()
        self._patterns = patterns or {}
        # The extra bytes let a secret that crosses the cut be masked whole.
        self._span = KEPT_BYTES + self._mask.longest
        self._head = b""
        self._tail = b""
        self._open_line = bytearray()

    def feed(self, chunk: bytes) -> None:
        self.size += len(chunk)
        room = self._span - len(self._head)
        self._head += chunk[:room]
        self._tail = (self._tail + chunk[room:])[-self._span :]
        lines, newline, rest = chunk.replace(b"\r", b"\n").rpartition(b"\n")
        if newline:
            self._scan(bytes(self._open_line) + lines)
            self._open_line.clear()
        self._open_line += rest[: self.max_line_bytes + 1 - len(self._open_line)]

    def close(self) -> None:
        self._scan(bytes(self._open_line))
        self._open_line.clear()

    def kept(self) -> bytes:
        """The masked output. If it is long, the middle is left out."""
        if self.size == len(self._head) + len(self._tail):
            return self._mask.data(self._head + self._tail)
        gap = f"\n[... {self.size - 2 * KEPT_BYTES:,} bytes left out ...]\n".encode()
        return self._mask.data(self._head)[:KEPT_BYTES] + gap + self._mask.data(self._tail)[-KEPT_BYTES:]

    def text(self) -> str:
        """`kept` as text, without colour codes and other control characters, apart from line ends."""
        # Masking is repeated, because a colour code in the middle of a secret hides it the first time.
        return self._mask.text(_CONTROL.sub("", without_escapes(self.kept()).decode(errors="replace")))

    def _scan(self, lines: bytes) -> None:
        lines = without_escapes(lines) if self.from_terminal else lines
        if self._on_lines:
            self._on_lines(lines)
        if filled := lines.rstrip():
            self.last_line = filled.rpartition(b"\n")[2]
        if filled and self._patterns:
            text = lines.decode(errors="replace")
            for name, pattern in self._patterns.items():
                if pattern.search(text) and (found := _last_match(pattern, text)) is not None:
                    self.matches[name] = found


def _last_match(pattern: re.Pattern[str], text: str) -> str | None:
    """Search line by line, so that the result does not depend on how the output was split into chunks."""
    for line in reversed(text.split("\n")):
        if found := pattern.findall(line):
            return str(found[-1])
    return None
