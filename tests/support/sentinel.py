"""A primary, a replica and Sentinels on loopback, whose failover takes about a second."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import redis

from support.servers import RedisServer, accepts, free_port, wait_for

NAME, PASSWORD, SENTINEL_PASSWORD = "fleet", "hunter2-redis", "hunter2-sentinel"


@contextmanager
def sentinel(folder, primary_port, *lines):
    """Yield the port of a Sentinel that needs no other to agree with it."""
    port = free_port()
    (file := folder / f"sentinel-{port}.conf").write_text(
        f"bind 127.0.0.1\nport {port}\ndir {folder}\nrequirepass {SENTINEL_PASSWORD}\n"
        f"sentinel monitor {NAME} 127.0.0.1 {primary_port} 1\n" + "\n".join(lines)
    )
    process = subprocess.Popen(["redis-server", file, "--sentinel"], stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: accepts(port), "a Sentinel to start")
        yield port
    finally:
        process.kill()
        process.wait()


@contextmanager
def replicated_redis(folder):
    """The first Sentinel in `url` is dead. After `watch`, the live one is quick to notice a death."""
    with ExitStack() as stack:
        login = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0")
        primary = stack.enter_context(RedisServer(*login))
        replica = stack.enter_context(RedisServer(*login, "--dir", folder))
        for server in (primary, replica):
            server.client = redis.Redis("127.0.0.1", server.port, password=PASSWORD, protocol=2)
        replica.client.replicaof("127.0.0.1", primary.port)
        wait_for(lambda: replica.client.info()["master_link_status"] == "up", "the replica to connect")
        port = stack.enter_context(sentinel(folder, primary.port, f"sentinel auth-pass {NAME} {PASSWORD}"))
        client = redis.Redis("127.0.0.1", port, password=SENTINEL_PASSWORD, protocol=2)
        wait_for(lambda: client.sentinel_slaves(NAME), "the Sentinel to find the replica")

        def fall_behind():
            """From now on the replica gets nothing. It may still be promoted for some seconds."""
            wait_for(lambda: primary.client.set("mark", 1) and replica.client.get("mark"), "the replica")
            (link,) = replica.client.client_list("master")
            replica.client.config_set("masterauth", "wrong")
            replica.client.client_kill(link["addr"])

        def fail_over():
            """Promote the replica, whatever the state of the primary."""

            def promoted():
                with suppress(redis.ResponseError):  # it has begun already, or the replica is not ready
                    client.execute_command("SENTINEL", "FAILOVER", NAME)
                return replica.client.info()["role"] == "master"

            wait_for(promoted, "the replica to be promoted")

        yield SimpleNamespace(
            url=f"sentinel://:{PASSWORD}@127.0.0.1:{free_port()},127.0.0.1:{port}/0"
            f"?master_name={NAME}&sentinel_password={SENTINEL_PASSWORD}",
            primary=primary,
            replica=replica,
            fall_behind=fall_behind,
            fail_over=fail_over,
            watch=lambda: client.execute_command("SENTINEL", "SET", NAME, "down-after-milliseconds", 4000),
        )
