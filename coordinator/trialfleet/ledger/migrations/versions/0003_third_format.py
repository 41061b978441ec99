"""Add the order in which results arrive, live records, runs' sizes and the folders of artifacts.

New columns are nullable and no row is rewritten, so a process of an earlier release that has the ledger open
can go on using it.
"""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Integer, Text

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
    op.add_column("runs", Column("bytes", BigInteger))
    op.create_table(
        "artifact_folders",
        Column("id", Text, primary_key=True),
        Column("made_by", Text, nullable=False, index=True),
        Column("store", Text, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        Column("removed", Boolean, nullable=False),
    )
