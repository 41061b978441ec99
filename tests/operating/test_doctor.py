"""`doctor` tries what a run does, so it finds servers that answer a ping and still cannot carry a run."""

import os
import subprocess

import pytest

from support.servers import RedisServer, free_port, wait_for
from trialfleet_workers import sandboxes


@pytest.fixture(autouse=True)
def no_slow_sandbox_checks(monkeypatch):
    monkeypatch.setattr(sandboxes, "diagnose", list)


def user(*rules):
    return ["--user", "me", "on", ">hunter2", *rules]


def doctor(desk, server, code):
    url = server.url.replace("//", "//me:hunter2@") if "--user" in server.arguments else server.url
    out = desk.call("doctor", "--broker", url, code=code).out
    assert "hunter2" not in out
    return out


@pytest.mark.parametrize("arguments", [[], user("~*", "&*", "+@all", "-@admin")], ids=["plain", "acl"])
def test_a_healthy_redis_passes_and_keeps_none_of_doctors_keys(desk, arguments):
    with RedisServer(*arguments, "--rdbcompression", "no") as server:
        assert "with 0 workers" in (out := doctor(desk, server, 0)) and "broker:" not in out
        assert server.client.keys("*doctor*") == []
        assert not any(b"doctor" in server.client.dump(key) for key in server.client.scan_iter())


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["--maxmemory", "1"], "raise Redis's `maxmemory`"),
        (["--min-replicas-to-write", "1"], "min-replicas-to-write 0"),
        (["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"], "maxmemory-policy noeviction"),
        (["--maxmemory", "100mb", "--maxmemory-policy", "volatile-ttl"], "maxmemory-policy noeviction"),
        (user("~*", "resetchannels", "+@all"), "every pub/sub channel"),
        (user("~*", "&*pidbox", "+@all"), "every pub/sub channel"),
        (user("~trialfleet:*", "&*", "+@all"), "every key and command"),
        *(
            (user("~*", "&*", "+@all", denied), "every key and command")
            for denied in ("-@scripting", "-@stream", "-brpop", "-psubscribe", "-publish", "-zadd", "-multi")
        ),
        (["--rename-command", "XADD", ""], "no command renamed"),
    ],
    ids=lambda value: " ".join(value[-2:]) if isinstance(value, list) else "",
)
def test_a_redis_that_cannot_carry_a_run_fails_with_its_remedy(desk, arguments, remedy):
    with RedisServer(*arguments) as server:
        assert remedy in doctor(desk, server, 1).partition("To fix:")[2]


def test_a_replica_fails(desk):
    with RedisServer("--replicaof", "127.0.0.1", str(free_port())) as server:
        assert "point the URL at the primary" in doctor(desk, server, 1)


def test_cluster_mode_fails(desk, tmp_path):
    cluster = ["--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--dir", tmp_path]
    with RedisServer(*cluster) as server:
        assert "cluster-enabled no" in doctor(desk, server, 1)


def test_a_redis_whose_save_failed_fails(desk, tmp_path):
    (gone := tmp_path / "gone").mkdir()
    with RedisServer("--dir", gone, "--save", "3600", "1") as server:
        gone.rmdir()
        server.client.bgsave()
        wait_for(lambda: server.client.info()["rdb_last_bgsave_status"] == "err")
        assert "fix the disk that Redis saves to" in doctor(desk, server, 1)


def test_an_eviction_policy_with_no_memory_limit_is_only_mentioned(desk):
    with RedisServer("--maxmemory-policy", "allkeys-lru") as server:
        assert "maxmemory-policy noeviction" in doctor(desk, server, 0)


def test_a_healthy_ledger_passes_and_is_left_as_it_was(desk, ledger_url):
    desk.set(ledger=ledger_url)
    run = desk.call("submit", desk.study()).out.strip()
    before = desk.row(run)
    assert desk.call("doctor").out.startswith("ok  ledger")
    with desk.history(run) as history:
        assert history.row == before and history.source.requests("") == []


def test_a_postgresql_ledger_that_cannot_be_written_fails(desk, postgres):
    desk.call("status", "--ledger", url := postgres.new_database())
    read_only = f"{url}?options=-cdefault_transaction_read_only%3Don"
    assert "use the primary server" in desk.call("doctor", "--ledger", read_only, code=1).out
    grants = "CREATE USER auditor; GRANT SELECT ON ALL TABLES IN SCHEMA public TO auditor"
    postgres.execute(grants, database=url.rpartition("/")[2])
    assert "grant this user" in desk.call("doctor", "--ledger", url.replace("test@", "auditor@"), code=1).out


def test_a_sqlite_ledger_that_cannot_be_created_fails(desk):
    os.mkdir(folder := desk.folder / "read-only")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro,size=1m", "tmpfs", folder], check=True)
    try:
        assert "a place that can be written" in desk.call("doctor", "--ledger", folder / "a/b.db", code=1).out
    finally:
        subprocess.run(["umount", folder], check=True)
