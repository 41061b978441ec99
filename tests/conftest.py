import pytest
from hypothesis import settings

from support.plugins import SHARED

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of measured tables, which belong to others and are not part of the project."""
    if not (SHARED / "tables").is_dir():
        pytest.skip("set SHARED_DATA to the folder of measured tables")
    return SHARED
