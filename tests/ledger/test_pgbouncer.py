"""A ledger behind PgBouncer in transaction mode, where each transaction may get another session."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa

from support.servers import accepts, free_port, wait_for
from trialfleet.ledger.store import Ledger

CONFIG = """
[databases]
* = host=127.0.0.1 port={server} user=test
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 2
server_round_robin = 1
"""


@pytest.fixture
def pooled(postgres):
    """Turns the URL of a database into its URL behind PgBouncer."""
    config = postgres.folder / "pgbouncer.ini"
    config.write_text(CONFIG.format(server=postgres.port, port=(port := free_port())))
    command = [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "--quiet", config]
    with subprocess.Popen(command, user="nobody" if os.geteuid() == 0 else None) as process:
        try:
            wait_for(lambda: accepts(port), "PgBouncer to start")
            yield lambda url: url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            process.kill()


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII"])
def test_a_ledger_is_created_by_several_clients_at_once_and_holds_a_run(desk, postgres, pooled, encoding):
    url = pooled(postgres.new_database(f"ENCODING '{encoding}' TEMPLATE template0"))

    def uuid(_):
        with Ledger(url) as ledger:
            return ledger.uuid

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(uuid, range(4)))) == 1
    assert desk.run("--ledger", url, name="é")["result_digest"] == desk.run(name="é")["result_digest"]
    desk.call("verify", "é", "--ledger", url)


def test_every_transaction_has_the_idle_timeout_and_no_other_client_inherits_it(postgres, pooled):
    show = "SHOW idle_in_transaction_session_timeout"
    with Ledger(url := pooled(postgres.new_database())) as ledger, psycopg.connect(url) as other:
        assert other.execute(show).fetchone() == ("0",)
        assert ledger.db.write(lambda connection: connection.scalar(sa.text(show))) == "30s"
