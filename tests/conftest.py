import pytest
from hypothesis import settings

from support.desk import Desk
from support.plugins import SHARED
from support.servers import PostgresServer, RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of measured tables, which belong to others and are not part of the project."""
    if not (SHARED / "tables").is_dir():
        pytest.skip("set SHARED_DATA to the folder of measured tables")
    return SHARED


@pytest.fixture
def desk(tmp_path):
    """A folder with a SQLite ledger and no broker, so runs are embedded."""
    desk = Desk(tmp_path / "desk")
    yield desk
    desk.close()


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def fleet(tmp_path, redis_server, postgres):
    """A folder whose settings name a private Redis and an empty PostgreSQL ledger. Nothing is started."""
    desk = Desk(tmp_path / "fleet", ledger=postgres.new_database(), broker=redis_server.url, lease_seconds=3)
    yield desk
    desk.close()
