"""Where the worker's Python lives, so that `python3` means the same inside Bubblewrap as outside."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
_QUESTION = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))"

# Not the whole prefix, which may be a project's folder or ~/.local.
_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg", "ssl")


@dataclass(frozen=True)
class Interpreter:
    bin: tuple[str, ...] = ()
    """What goes first in PATH."""
    paths: tuple[str, ...] = ()
    """What must be visible."""


def interpreter_for(program: str) -> Interpreter:
    """The Python that `program` names, or else the one that a script which it runs would find."""
    is_pinned = "/" in program and not os.path.isabs(program)
    name = program if _PYTHON.fullmatch(os.path.basename(program)) and not is_pinned else "python3"
    found = shutil.which(name)
    try:
        return _ask(os.path.abspath(found)) if found else Interpreter()
    except (OSError, ValueError, subprocess.SubprocessError):
        return Interpreter()  # the program then cannot start, and says so


@cache
def _ask(command: str) -> Interpreter:
    """It is asked, because `command` may be a version manager's script that chooses another."""
    answer = subprocess.run(
        [command, "-I", "-c", _QUESTION],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=True,
        timeout=60,
    )
    executable, *prefixes = map(Path, json.loads(answer.stdout))
    links = [executable]
    while links[-1].is_symlink():
        links.append(Path(os.path.normpath(links[-1].parent / links[-1].readlink())))
    prefixes += [link.parent.parent for link in (*links, executable.resolve()) if link.parent.name == "bin"]
    outside = {prefix for prefix in prefixes if prefix != Path("/") and not prefix.is_relative_to("/usr")}
    paths = sorted(str(prefix / part) for prefix in outside for part in _PARTS if (prefix / part).exists())
    return Interpreter((str(executable.parent),), tuple(paths))
