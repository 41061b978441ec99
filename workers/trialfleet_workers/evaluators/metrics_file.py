"""Reading the file in which a program leaves its metrics."""

import json
import os
from pathlib import Path

from trialfleet_core.digests import Json
from trialfleet_workers.evaluators.values import Reduction, flattened
from trialfleet_workers.programs.results import InvalidReply

MAX_BYTES = 64 * 2**20


def remove_stale(out: Path, name: str) -> None:
    """A pinned copy from an earlier training must not pass for this one's result."""
    if path := _inside(out, name):
        path.unlink()


def read(out: Path, name: str, reduction: Reduction) -> Json | None:
    """The file's values, or `None` if there is no such file. Call this only after the program has ended.

    The file may hold one object, a list of objects, or one object a line. Each is added to `reduction`, and
    the last value of each key is returned.
    """
    if (path := _inside(out, name)) is None:
        return None
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidReply(f'metrics_file "{name}" cannot be read: {error.strerror}') from None
    if len(data) > MAX_BYTES:
        raise InvalidReply(f'metrics_file "{name}" is larger than {MAX_BYTES >> 20} MB')
    values: Json = {}
    for record in map(flattened, _records(data, name)):
        reduction.add(record)
        values |= record
    return values


def _inside(out: Path, name: str) -> Path | None:
    """A link that leads out of the folder is not followed, since a confined program could have made it."""
    path = Path(os.path.realpath(out / name))
    return path if path.is_relative_to(out) and os.path.isfile(path) else None


def _records(data: bytes, name: str) -> list[Json]:
    try:
        whole = json.loads(data)
    except (ValueError, RecursionError) as error:
        try:
            whole = [json.loads(line) for line in data.splitlines() if line.strip()]
        except (ValueError, RecursionError):
            # "Extra data" means that the first line is valid, so it would point to the wrong place.
            located = isinstance(error, json.JSONDecodeError) and error.msg != "Extra data"
            where = f": {error}" if located else ""
            raise InvalidReply(f'metrics_file "{name}" is neither valid JSON nor JSON lines{where}') from None
    records = whole if isinstance(whole, list) else [whole]
    if not records or not all(isinstance(one, dict) for one in records):
        raise InvalidReply(f'metrics_file "{name}" must hold a JSON object, a list of them, or one a line')
    return records
