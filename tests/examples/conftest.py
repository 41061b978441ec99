import shutil
import tomllib
from pathlib import Path

import pytest

from support.desk import toml
from support.repos import git

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(desk):
    """Copy an example into a repository of its own. `change(study)` may alter the parsed study file."""

    def copy(name, change=lambda study: None):
        shutil.copytree(EXAMPLES / name, desk.folder, dirs_exist_ok=True)
        change(study := tomllib.loads((desk.folder / "study.toml").read_text()))
        desk.write("study.toml", "".join(f"{key} = {toml(value)}\n" for key, value in study.items()))
        git(desk.folder, "init", "-q", "-b", "main")
        git(desk.folder, "add", ".")
        git(desk.folder, "commit", "-qm", "Start")
        return study

    return copy
