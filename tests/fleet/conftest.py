import pytest

from support.desk import Desk
from support.scene import DESIGN, Scene


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The result digest of the scene's study, run embedded."""
    desk = Desk(tmp_path_factory.mktemp("undisturbed"))
    return desk.run(design=DESIGN, evaluator=desk.program())["result_digest"]


@pytest.fixture
def scene(fleet, undisturbed):
    scene = Scene(fleet, undisturbed)
    with scene.ledger:
        yield scene
    for process in fleet.processes:
        print(process.paths[1].name, process.err)
