"""The first format."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, LargeBinary, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "meta",
        Column("key", Text, primary_key=True),
        Column("value", Text, nullable=False),
    )
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("plan", Text, nullable=False),
        Column("controls", JSON, nullable=False),
        Column("state", Text, nullable=False),
        Column("reason", Text),
        Column("waiting", Text),
        Column("created_at", Double, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("head", Text, nullable=False),
        Column("writes", Integer, nullable=False),
        Column("owner", Text),
        Column("lease_domain", Text),
        Column("held_until", Double, nullable=False),
        Column("forgiven", Integer, nullable=False),
        Column("seconds", Double, nullable=False),
        Column("evaluations", Integer, nullable=False),
        Column("planned", Integer, nullable=False),
        Column("tested", Boolean, nullable=False),
    )
    op.create_table(
        "receipts",
        Column("run", Text, primary_key=True),
        Column("seq", Integer, primary_key=True, autoincrement=False),
        Column("prev", Text),
        Column("phase", Text, nullable=False),
        Column("replicate", Integer),
        Column("round", Integer),
        Column("input", Text, nullable=False),
        Column("output", Text, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("at", Text, nullable=False),
        Column("hash", Text, nullable=False),
    )
    op.create_table(
        "payloads",
        Column("digest", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "results",
        Column("run", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
        Column("digest", Text, nullable=False),
        Column("attempt", Integer),
        Column("source", Text),
        Column("second_look", Boolean, nullable=False),
        Column("after_seq", Integer, nullable=False),
    )
    op.create_table(
        "attempts",
        Column("run", Text, primary_key=True),
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("phase", Text, nullable=False),
        Column("arm", Text),
        Column("queue", Text, nullable=False),
        Column("tasks", JSON, nullable=False),
        Column("epoch", Integer, nullable=False),
        Column("after_seq", Integer, nullable=False),
        Column("sent_at", Double, nullable=False),
        Column("reserved", JSON, nullable=False),
        Column("state", Text, nullable=False),
        Column("spent", JSON),
        Column("host", Text),
        Column("started_at", Double),
        Column("ended_at", Double),
        Column("setbacks", JSON, nullable=False),
        Column("models", JSON, nullable=False),
    )
    op.create_table(
        "inbox",
        Column("id", Integer, primary_key=True),
        Column("run", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("body", JSON, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_runs_name", "runs", ["name"])
    op.create_index("ix_runs_state", "runs", ["state"])
    op.create_index("ix_inbox_run", "inbox", ["run"])
