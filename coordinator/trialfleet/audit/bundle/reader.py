"""A bundle as a source of one run's history."""

import io
import json
import re
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from trialfleet.audit.bundle.archive import (
    ARTIFACTS,
    ATTEMPTS,
    FORMAT,
    MANIFEST,
    PAYLOADS,
    RECEIPTS,
    RESULTS,
    Archive,
)
from trialfleet.ledger.records import Attempt, RunRow, State
from trialfleet.results.history import History
from trialfleet_core.errors import BadInput, Corrupt
from trialfleet_core.protocol.artifacts import Artifact
from trialfleet_core.protocol.receipts import Receipt
from trialfleet_core.protocol.tasks import Result
from trialfleet_core.study.spec import NAME
from trialfleet_workers.artifacts.store import checked

T = TypeVar("T")

RUN_ID = re.compile(rf"{NAME.pattern}-[0-9a-f]{{8}}")
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
    struct.error,
)
_RECEIPT = TypeAdapter(Receipt)


class SealedLooks(BaseModel):
    """The sender's word: no receipt covers it."""

    used: bool
    second_look: bool
    earlier_runs: list[Annotated[str, Field(pattern=f"^{RUN_ID.pattern}$")]]


class BundleManifest(BaseModel):
    format: int
    run: str
    state: State
    head: str
    sealed: SealedLooks | None = None


class ResultLine(BaseModel, strict=True):
    key: str
    body: str
    digest: str
    attempt: int | None
    source: str | None
    second_look: bool
    after_seq: int


@contextmanager
def read_bundle(path: Path) -> Iterator[History]:
    """Yield the run in a bundle, unverified. Errors that its contents cause in the block name the file."""
    try:
        with closing(Archive(path)) as archive:
            bundle = _Bundle(archive)
            history = History(bundle, bundle.row)
            yield history
            if history.plan.name != bundle.row.name:
                raise Corrupt(
                    f"is labelled {bundle.row.id:.100}, but holds a run of {history.plan.name:.100}"
                )
    except (BadInput, Corrupt) as error:
        raise type(error)(f"{path}: {error}") from None
    except _MALFORMED as error:
        raise Corrupt(f"{path}: is damaged: a record has the wrong form ({error!r:.200})") from None


class _Bundle:
    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        described = json.loads(archive.read(MANIFEST))
        if (format := described["format"]) != FORMAT:
            raise BadInput(f"has format {format!r:.20}, and this release reads {FORMAT}; upgrade trialfleet")
        manifest = BundleManifest.model_validate(described)
        self._receipts = self._lines(RECEIPTS, _receipt)
        self._results = self._lines(RESULTS, _result)
        self._attempts = self._lines(ATTEMPTS, lambda line: Attempt.from_row(json.loads(line)))
        # The other columns say who owns the run, which means nothing outside its ledger.
        row: dict[str, Any] = dict.fromkeys(field.name for field in fields(RunRow))
        row |= {"id": manifest.run, "name": manifest.run.rpartition("-")[0], "head": manifest.head}
        row |= {"state": manifest.state.value, "plan": self._receipts[0].input if self._receipts else ""}
        row["config"] = manifest.model_dump(include={"sealed"}, exclude_none=True)
        self.row = RunRow(**row)

    def _lines(self, name: str, parse: Callable[[bytes], T]) -> list[T]:
        records = []
        for number, line in enumerate(io.BytesIO(self._archive.read(name)), 1):
            try:
                records.append(parse(line))
            except _MALFORMED:
                raise Corrupt(f"is damaged: line {number} of {name} has the wrong form") from None
        return records

    def receipts(self, run: str, last: bool = False) -> list[Receipt]:
        return self._receipts[-1:] if last else self._receipts

    def payloads(self, digests: Collection[str]) -> dict[str, bytes]:
        held = (digest for digest in digests if PAYLOADS + digest in self._archive.names)
        return {digest: self._archive.read(PAYLOADS + digest) for digest in held}

    def results(self, run: str) -> list[tuple[Result, int]]:
        return self._results

    def attempts(self, run: str) -> list[Attempt]:
        return self._attempts

    def artifact(self, file: Artifact) -> Iterator[bytes] | None:
        return self._checked(file) if ARTIFACTS + file.digest in self._archive.names else None

    def _checked(self, file: Artifact) -> Iterator[bytes]:
        try:
            yield from checked(self._archive.pieces(ARTIFACTS + file.digest), file)
        except Corrupt as error:
            raise Corrupt(f'the artifact "{file.name}" {error}') from None


def _receipt(line: bytes) -> Receipt:
    """Refuse a line with an unknown field, since the receipt's hash would not cover that field."""
    _RECEIPT.validate_json(line, strict=True)
    return Receipt(**json.loads(line))


def _result(line: bytes) -> tuple[Result, int]:
    one = ResultLine.model_validate_json(line)
    return Result(
        one.key, one.body.encode(), one.digest, one.attempt, one.source, one.second_look
    ), one.after_seq
