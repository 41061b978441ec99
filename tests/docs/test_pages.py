"""The manual is run: `sh` blocks as they stand, and the whole studies that they use."""

import re
import shlex
import subprocess
import sys
import tomllib
from importlib.metadata import entry_points
from pathlib import Path
from typing import get_args

import pytest
from typer.main import get_command

from trialfleet.cli.main import COMMANDS, app
from trialfleet_core.study.sections import Section
from trialfleet_core.study.spec import StudySpec
from trialfleet_workers.gateway.settings import GatewaySettings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    """Each block, with the text before it."""
    text = page.read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [(text[: block.start()], block[1]) for block in found]


@pytest.mark.timeout(600)
def test_every_shell_block_runs(desk):
    """The pages share a ledger, so the starter study is paid for once."""
    env = desk.env | {"PATH": f"{Path(sys.executable).parent}:{desk.env['PATH']}"}
    scripts = {page: "".join(script for _, script in blocks(page, "sh")) for page in PAGES}
    assert sum(map(bool, scripts.values())) >= 5
    for index, (page, script) in enumerate(scripts.items()):
        (folder := desk.folder / str(index)).mkdir()
        for before, study in blocks(page, "toml"):
            if "name" in tomllib.loads(study):
                named = re.search(r"`([\w-]+\.toml)`:\s*$", before)
                (folder / (named[1] if named else "study.toml")).write_text(study)
                assert script or page.name == "README.md", f"{page.name} has a study that nothing runs"
        done = subprocess.run(["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{page.name}: {done.stderr}"


@each_page
def test_transcripts_use_real_commands_and_targets(page):
    """These need servers or never end. The tests of the fleet and the examples run them."""
    lines = [
        line[2:] for _, text in blocks(page, "console") for line in text.splitlines() if line[:2] == "$ "
    ]
    targets = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("*/*.mk")))
    for part in (part for line in lines for part in line.split("&&")):
        program, *arguments = shlex.split(part, comments=True)
        if Path(program).name == "trialfleet":
            get_command(app).commands[arguments[0]].make_context(arguments[0], arguments[1:])
        elif program == "make":
            assert f"\n{arguments[0]}:" in targets


@each_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def keys_of(section):
    for name, field in section.model_fields.items():
        yield field.alias or name
        kinds = [field.annotation]
        for kind in kinds:
            kinds += get_args(kind)
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from keys_of(kind)


def test_every_key_command_and_page_is_in_the_manual():
    groups = [f"trialfleet.{role}" for role in ("forecasters", "allocators", "evaluators", "proposers")]
    plugins = [
        point.load() for group in groups for point in entry_points(group=group) if point.name != "function"
    ]
    keys = {key for section in (StudySpec, GatewaySettings, *plugins) for key in keys_of(section)}
    assert [key for key in sorted(keys) if not re.search(rf"`[^`\n]*\b{key}\b[^`\n]*`", MANUAL)] == []
    assert [name for name in COMMANDS if f"`{name}" not in (ROOT / "docs/commands.md").read_text()] == []
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
