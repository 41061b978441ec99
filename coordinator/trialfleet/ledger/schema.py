"""The tables of the current format. Any change here needs a migration."""

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

FORMATS = ("0001", "0002")
FORMAT = FORMATS[-1]
metadata = MetaData()

meta = Table(
    "meta",
    metadata,
    Column("key", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False, index=True),
    Column("plan", Text, nullable=False),
    Column("controls", JSON, key="config", nullable=False),
    Column("state", Text, nullable=False, index=True),
    Column("reason", Text),
    Column("waiting", Text),
    Column("created_at", Double, nullable=False),
    # The fence: a write names the epoch, head and count of writes that it expects.
    Column("epoch", Integer, nullable=False),
    Column("head", Text, nullable=False),
    Column("writes", Integer, nullable=False),
    Column("owner", Text),
    Column("lease_domain", Text),
    Column("held_until", Double, nullable=False),
    # Task errors of attempts up to this number came before the last resume, and no longer count.
    Column("forgiven", Integer, key="retries_reset_after", nullable=False),
    Column("seconds", Double, nullable=False),
    Column("evaluations", Integer, nullable=False),
    Column("planned", Integer, nullable=False),
    Column("tested", Boolean, nullable=False),
    # When the run was last submitted, run or resumed. It is null in rows that format 0001 wrote.
    Column("last_run_at", Double, info={"since": "0002"}),
    Column("progress", JSON(none_as_null=True), info={"since": "0002"}),
)

receipts = Table(
    "receipts",
    metadata,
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

payloads = Table(
    "payloads",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("run", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    Column("digest", Text, nullable=False),
    Column("attempt", Integer),
    Column("source", Text),
    Column("second_look", Boolean, nullable=False),
    # The last receipt that was durable when the result came. The firewall is checked against it.
    Column("after_seq", Integer, nullable=False),
)

attempts = Table(
    "attempts",
    metadata,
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

inbox = Table(
    "inbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("run", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("body", JSON, nullable=False),
    Index("ix_inbox_run", "run"),
    sqlite_autoincrement=True,
)
