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
_PRINT_PATHS = "import json, sys; print(json.dumps([sys.executable, sys.prefix, sys.base_prefix]))"

# Only these parts of a Python prefix are mounted, since the prefix may be a project folder or ~/.local.
_PARTS = ("bin", "lib", "lib64", "pyvenv.cfg", "ssl")


@dataclass(frozen=True)
class Interpreter:
    bin: tuple[str, ...] = ()
    """Folders to put first in PATH."""
    paths: tuple[str, ...] = ()
    """Paths to mount in the sandbox."""


def interpreter_for(program: str) -> Interpreter:
    """The Python that `program` names or shares a virtualenv with, or else the worker's `python3`."""
    is_pinned = "/" in program and not os.path.isabs(program)
    name = program if _PYTHON.fullmatch(os.path.basename(program)) and not is_pinned else "python3"
    if os.path.isabs(program) and name != program and is_in_virtualenv(Path(program)):
        name = str(Path(program).with_name("python"))
    found = shutil.which(name)
    try:
        return _inspect(os.path.abspath(found)) if found else Interpreter()
    except (OSError, ValueError, subprocess.SubprocessError):
        return Interpreter()  # If the program needs Python, its failure to start is reported.


def is_in_virtualenv(program: Path) -> bool:
    """Whether it is one of the programs of a virtualenv or a conda environment."""
    return any(os.path.exists(program.parent.parent / marker) for marker in ("pyvenv.cfg", "conda-meta"))


@cache
def _inspect(command: str) -> Interpreter:
    """Run the interpreter to learn its paths, because `command` may be a version manager's shim."""
    answer = subprocess.run(
        [command, "-I", "-c", _PRINT_PATHS],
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
