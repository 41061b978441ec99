"""Number each run's results in the order in which they are recorded.

New columns are nullable and no row is rewritten, so a process of an earlier release that has the ledger open
can go on using it.
"""

from alembic import op
from sqlalchemy import Column, Integer

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("results", Column("arrival", Integer))
    op.create_index("ix_results_arrival", "results", ["run", "arrival"])
