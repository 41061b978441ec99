"""The tools of the built-in loop that read and change files.

They run in the worker, between commands, so no program can replace a path while they use it.
"""

import os
from itertools import islice
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_workers.proposers.agents.own_tools import (
    MAX_RESULT_CHARACTERS,
    Tool,
    ToolError,
    takes,
    text_argument,
)

MAX_FILE_BYTES = 8 * 2**20
_ENTRIES_LISTED = 1000


class FileTools:
    def __init__(self, root: Path, seen_as: str) -> None:
        self._root, self._seen_as = root, seen_as

    @property
    def tools(self) -> dict[str, Tool]:
        line = {"type": "integer", "description": "The first line to show, counted from 1."}
        edit = "Replace `search`, which must occur exactly once in the file, by `replace`."
        return {
            "read": Tool("Read a file, or list a folder.", takes("path", line=line), self._read),
            "edit": Tool(edit, takes("path", "search", "replace"), self._edit),
            "write": Tool("Create a file, or replace all of it.", takes("path", "content"), self._write),
        }

    def _path(self, arguments: Json) -> Path:
        name = text_argument(arguments, "path")
        if "\0" in name:
            raise ToolError("a path cannot have a NUL character")
        path = Path(os.path.realpath(self._root / name.removeprefix(f"{self._seen_as}/")))
        if not path.is_relative_to(self._root):
            raise ToolError("the path leads outside the working folder")
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise ToolError("the path is neither a file nor a folder")
        return path

    def _read(self, arguments: Json) -> str:
        if (path := self._path(arguments)).is_dir():
            entries = islice(os.scandir(path), _ENTRIES_LISTED)
            return "\n".join(sorted(one.name + "/" * one.is_dir(follow_symlinks=False) for one in entries))
        first = max(line, 1) if isinstance(line := arguments.get("line"), int) else 1
        text = "".join(_contents(path).decode(errors="replace").splitlines(keepends=True)[first - 1 :])
        if len(text) <= MAX_RESULT_CHARACTERS:
            return text
        shown = (start := text[: MAX_RESULT_CHARACTERS - 100]).rpartition("\n")[0] or start
        return f"{shown}\n[The file goes on at line {first + len(shown.splitlines())}.]"

    def _edit(self, arguments: Json) -> str:
        search, replacement = (text_argument(arguments, name).encode() for name in ("search", "replace"))
        data = _contents(path := self._path(arguments))
        if search not in data and b"\r\n" in data:  # models write "\n" whatever the file has
            search, replacement = (text.replace(b"\n", b"\r\n") for text in (search, replacement))
        if not search or (found := data.count(search)) != 1:
            raise ToolError(f"`search` occurs {found} times in the file" if search else "`search` is empty")
        path.write_bytes(data.replace(search, replacement))
        return "Edited."

    def _write(self, arguments: Json) -> str:
        content = text_argument(arguments, "content")
        (path := self._path(arguments)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode())
        return "Written."


def _contents(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"the file is larger than {MAX_FILE_BYTES >> 20} MB; use a command")
    return path.read_bytes()
