"""Reading the sizes that a Parquet file declares. Polars reports them only after unpacking the file."""

import os
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

_MAX_FOOTER_BYTES = 32 * 2**20
_MAX_DEPTH = 16

# Field numbers in parquet.thrift.
_SCHEMA, _ROW_GROUPS = 2, 4
_GROUP_COLUMNS, _GROUP_ROWS = 1, 3
_COLUMN_METADATA, _UNCOMPRESSED_SIZE = 3, 6


@dataclass(frozen=True)
class Footer:
    rows: int
    columns: int
    unpacked_bytes: int


def read_footer(path: Path) -> Footer:
    """Raise `ValueError` if the footer is missing or damaged."""
    with path.open("rb") as stream:
        end = stream.seek(max(0, stream.seek(0, os.SEEK_END) - 8))
        size = int.from_bytes(stream.read(4), "little")
        if stream.read() != b"PAR1" or size > min(end, _MAX_FOOTER_BYTES):
            raise ValueError("its end is missing, encrypted or too large")
        stream.seek(end - size)
        data = BytesIO(stream.read(size))
    try:
        metadata = _struct(data, 0)
        groups = metadata[_ROW_GROUPS]
        chunks = (chunk[_COLUMN_METADATA] for group in groups for chunk in group[_GROUP_COLUMNS])
        return Footer(
            sum(abs(group[_GROUP_ROWS]) for group in groups),
            len(metadata[_SCHEMA]) - 1,
            sum(abs(chunk[_UNCOMPRESSED_SIZE]) for chunk in chunks),
        )
    except (LookupError, TypeError, OverflowError):
        raise ValueError("its footer is damaged") from None


def _struct(data: BytesIO, depth: int) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, by field number. Only integers and containers are kept."""
    fields, number = {}, 0
    while head := data.read(1)[0]:
        step, kind = divmod(head, 16)
        number = number + step if step else _varint(data) >> 1
        fields[number] = None if kind in (1, 2) else _value(data, kind, depth + 1)
    return fields


def _value(data: BytesIO, kind: int, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise LookupError
    match kind:
        case 1 | 2 | 3:  # a byte, or a boolean in a list
            return data.read(1)[0]
        case 4 | 5 | 6:  # an integer, zigzag-coded
            coded = _varint(data)
            return (coded >> 1) ^ -(coded & 1)
        case 7:  # a double
            return data.read(8)[7]
        case 8:  # a string
            return data.seek(_varint(data), os.SEEK_CUR)
        case 9 | 10:  # a list or set
            count, inner = divmod(data.read(1)[0], 16)
            return [_value(data, inner, depth + 1) for _ in range(_varint(data) if count == 15 else count)]
        case 12:
            return _struct(data, depth)
    raise LookupError


def _varint(data: BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = data.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise OverflowError
