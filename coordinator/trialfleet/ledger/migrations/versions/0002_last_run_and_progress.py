"""Record when each run was last run, and its progress.

Both columns are nullable and no row is rewritten, so a process of the previous release that has
the ledger open can go on reading, inserting and updating runs.
"""

from alembic import op
from sqlalchemy import JSON, Column, Double

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("runs", Column("last_run_at", Double))
    op.add_column("runs", Column("progress", JSON))
