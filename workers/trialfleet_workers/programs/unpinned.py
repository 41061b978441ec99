"""Warnings about files beside the study that a command needs and will not find."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from trialfleet_core.study.pinned import MAX_FILE_BYTES, Manifest
from trialfleet_workers.plugins.pinning import Pinning

_SCRIPT_SUFFIXES = (".py", ".sh", ".r", ".jl", ".js", ".pl", ".rb", ".lua", ".awk")
_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)
_DATA_FILE = re.compile(r"""["']([\w./-]{1,200}\.(?:csv|tsv|parquet|npy|npz|h5|jsonl|txt|ya?ml))["']""")
_WRITES = re.compile(r"""write|save|dump|\.to_|["'][wax]b?\+?["']""")


def named_paths(arguments: Sequence[str]) -> Iterator[str]:
    """What in the arguments may be a relative path: each as a whole, or what follows its "="."""
    for argument in arguments:
        name = os.path.normpath(argument.split("=", 1)[-1])
        if name != "." and not os.path.isabs(name):
            yield name


def named_scripts(arguments: Sequence[str]) -> list[str]:
    return [name for name in named_paths(arguments) if name.lower().endswith(_SCRIPT_SUFFIXES)]


def warnings(
    arguments: Sequence[str], manifest: Manifest, linked: Collection[str], pinning: Pinning
) -> Iterator[str]:
    """`linked` are the further paths that the program will find in its work folder."""
    present = {*manifest, *linked, *pinning.sealed, *(pinning.start.files if pinning.start else ())}
    folders = {str(parent) for name in present for parent in PurePosixPath(name).parents}

    def is_missing(name: str) -> bool:
        under_link = any(PurePosixPath(name).is_relative_to(link) for link in linked)
        return not (name in present or name in folders or under_link) and _has_content(pinning.folder / name)

    for name in filter(is_missing, named_paths(arguments)):
        yield (
            f'[{pinning.place}] command names "{name}", which is not pinned, so the program will '
            f"not find it; {_remedy(pinning.folder, name)}"
        )
    for script in named_scripts(arguments):
        if script in manifest and script.endswith(".py"):
            source = pinning.blobs[manifest[script]["digest"]].decode(errors="replace")
            for name in filter(is_missing, _modules(source, script, pinning.folder)):
                yield f'[{pinning.place}] {script} imports "{name}", which is not pinned; add it to files'
            for name in filter(is_missing, named_paths(list(_data_files(source)))):
                yield (
                    f'[{pinning.place}] {script} names "{name}", which is not pinned; if it reads that file, '
                    + _remedy(pinning.folder, name)
                )


def _modules(source: str, script: str, folder: Path) -> Iterator[str]:
    """For each import, the file or package that it would have beside the script."""
    for module in _IMPORT.findall(source):
        path = PurePosixPath(script).with_name(module)
        yield str(path) if os.path.isfile(folder / path / "__init__.py") else f"{path}.py"


def _data_files(source: str) -> Iterator[str]:
    """The quoted names of data files, except on lines that seem to write them."""
    for line in source.splitlines():
        if not _WRITES.search(line):
            yield from _DATA_FILE.findall(line)


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) or (os.path.isdir(path) and any(next(os.walk(path), ())[1:]))


def _remedy(folder: Path, name: str) -> str:
    if name.split("/")[0] == "..":
        return f'write "{os.path.abspath(folder / name)}" instead, and in a sandbox add that to mounts'
    if os.path.isdir(folder / name):
        return "if it is data to read, add it to mounts, and if it is code, to files"
    return f"add it to {'mounts' if os.path.getsize(folder / name) > MAX_FILE_BYTES else 'files'}"
