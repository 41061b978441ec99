"""Number each run's results in the order in which they are recorded, and add the live records.

New columns are nullable and no row is rewritten, so a process of an earlier release that has the ledger open
can go on using it.
"""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Integer, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("results", Column("arrival", Integer))
    op.create_index("ix_results_arrival", "results", ["run", "arrival"])
    op.create_table(
        "live_records",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("run", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("number", Integer, nullable=False),
        Column("key", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("body", JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_live_records_run", "live_records", ["run", "id"])
    op.create_index("ix_live_records_key", "live_records", ["run", "key"])
