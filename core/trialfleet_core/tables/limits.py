"""How large a table may be."""

from trialfleet_core.errors import BadInput

MAX_FILE_BYTES = 256 * 2**20
MAX_UNPACKED_BYTES = 256 * 2**20
MAX_ROWS = 2_000_000
MAX_COLUMNS = 5_000
MAX_CELLS = 25_000_000
MAX_CELL_LENGTH = 100_000
MAX_ROW_LENGTH = 2_000_000


def check_shape(file: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise BadInput(f"{file}: a table is limited to {MAX_COLUMNS:,} columns; remove those not needed")
    if rows > MAX_ROWS:
        raise BadInput(f"{file}: a table is limited to {MAX_ROWS:,} rows; remove those not needed")
    if rows * columns > MAX_CELLS:
        raise BadInput(f"{file}: a table is limited to {MAX_CELLS:,} cells; remove some rows or columns")


def check_unpacked(file: str, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise BadInput(
            f"{file}: a table is limited to {MAX_UNPACKED_BYTES >> 20} MB once unpacked, and this has more; "
            "remove the sheets or columns not needed"
        )


def cell_too_long(file: str, row: int) -> BadInput:
    return BadInput(
        f"{file}: row {row}: a cell is limited to {MAX_CELL_LENGTH:,} characters; "
        "shorten it, or close the quotation mark that opens it"
    )
