"""The tables of the current format. Any change here needs a migration."""

from weakref import WeakKeyDictionary

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

FORMATS = ("0001", "0002", "0003")
FORMAT = FORMATS[-1]
metadata = MetaData()


class SafeText(TypeDecorator[str]):
    """Text in which each character that the database would refuse is written as a backslash escape.

    Those are NUL, lone surrogates, and characters outside the database's encoding. A program's error
    message can hold any of them. JSON columns need no such care, because JSON is stored as ASCII.
    """

    impl = Text
    cache_ok = True
    encodings = WeakKeyDictionary[Dialect, str]()
    """The Python codec of each engine's database, where it may not be UTF-8."""

    @classmethod
    def escaped(cls, text: str, dialect: Dialect) -> str:
        encoding = cls.encodings.get(dialect, "utf-8")
        return text.replace("\0", "\\x00").encode(encoding, "backslashreplace").decode(encoding)

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and self.escaped(value, dialect)


meta = Table(
    "meta",
    metadata,
    Column("key", SafeText, primary_key=True),
    Column("value", SafeText, nullable=False),
)

runs = Table(
    "runs",
    metadata,
    Column("id", SafeText, primary_key=True),
    Column("name", SafeText, nullable=False, index=True),
    Column("plan", SafeText, nullable=False),
    Column("controls", JSON, key="config", nullable=False),
    Column("state", SafeText, nullable=False, index=True),
    Column("reason", SafeText),
    Column("waiting", SafeText),
    Column("created_at", Double, nullable=False),
    # Fencing: a write succeeds only if the epoch, head and count of writes are those that it expects.
    Column("epoch", Integer, nullable=False),
    Column("head", SafeText, nullable=False),
    Column("writes", Integer, nullable=False),
    Column("owner", SafeText),
    Column("lease_domain", SafeText),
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
    # About how much the run has written to the ledger. It is null for a run that an earlier format began.
    Column("bytes", BigInteger, info={"since": "0003"}),
)

receipts = Table(
    "receipts",
    metadata,
    Column("run", SafeText, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("prev", SafeText),
    Column("phase", SafeText, nullable=False),
    Column("replicate", Integer),
    Column("round", Integer),
    Column("input", SafeText, nullable=False),
    Column("output", SafeText, nullable=False),
    Column("epoch", Integer, nullable=False),
    Column("at", SafeText, nullable=False),
    Column("hash", SafeText, nullable=False),
)

payloads = Table(
    "payloads",
    metadata,
    Column("digest", SafeText, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

results = Table(
    "results",
    metadata,
    Column("run", SafeText, primary_key=True),
    Column("key", SafeText, primary_key=True),
    Column("body", LargeBinary, nullable=False),
    Column("digest", SafeText, nullable=False),
    Column("attempt", Integer),
    Column("source", SafeText),
    Column("second_look", Boolean, nullable=False),
    # The last receipt that was committed when the result arrived. `verify` uses it to check that
    # nothing was measured before its pick was committed.
    Column("after_seq", Integer, nullable=False),
    # Its place among the run's results, from 1, in the order of recording. Earlier formats left it null.
    Column("arrival", Integer, info={"since": "0003"}),
    Index("ix_results_arrival", "run", "arrival"),
)

attempts = Table(
    "attempts",
    metadata,
    Column("run", SafeText, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("phase", SafeText, nullable=False),
    Column("arm", SafeText),
    Column("queue", SafeText, nullable=False),
    Column("tasks", JSON, nullable=False),
    Column("epoch", Integer, nullable=False),
    Column("after_seq", Integer, nullable=False),
    Column("sent_at", Double, nullable=False),
    Column("reserved", JSON, nullable=False),
    Column("state", SafeText, nullable=False),
    Column("spent", JSON),
    Column("host", SafeText),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("setbacks", JSON, nullable=False),
    Column("models", JSON, nullable=False),
)

# What attempts report while they run. A task's steps are deleted from here once its result has them.
live_records = Table(
    "live_records",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("run", SafeText, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("number", Integer, nullable=False),
    Column("key", SafeText, nullable=False),
    Column("name", SafeText, nullable=False),
    Column("body", JSON, nullable=False),
    Index("ix_live_records_run", "run", "id"),
    Index("ix_live_records_key", "run", "key"),
    sqlite_autoincrement=True,
    info={"since": "0003"},
)

# Each evaluation's folder in an artifact store. It outlives the run that made it while another refers to it.
artifact_folders = Table(
    "artifact_folders",
    metadata,
    Column("id", SafeText, primary_key=True),
    Column("made_by", SafeText, nullable=False, index=True),
    Column("store", SafeText, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("removed", Boolean, nullable=False),
    info={"since": "0003"},
)

inbox = Table(
    "inbox",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("run", SafeText, nullable=False),
    Column("kind", SafeText, nullable=False),
    Column("body", JSON, nullable=False),
    Index("ix_inbox_run", "run"),
    sqlite_autoincrement=True,
)
