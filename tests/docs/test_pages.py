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
INDEX = ROOT / "docs/README.md"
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
        for before, program in blocks(page, "python"):
            if named := re.search(r"`(\w+\.py)`:\s*$", before):
                (folder / named[1]).write_text(program)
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


def links(text):
    """The path and the anchor of each link within the repository. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)


def anchors(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_every_page_is_in_the_index():
    listed = {path for path, _ in links(INDEX.read_text())}
    assert {page.name for page in ROOT.glob("docs/*.md")} - listed == {INDEX.name}


def missing_from_the_reference(names):
    """The names that no reference page has in backticks. The index says which pages those are."""
    section = INDEX.read_text().split("## Reference")[1].split("\n## ")[0]
    text = "\n".join((INDEX.parent / path).read_text() for path, _ in links(section))
    code = " ".join(re.findall(r"`([^`\n]+)`", text))
    return sorted(name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", code))


def keys_of(section):
    for name, field in section.model_fields.items():
        yield field.alias or name
        kinds = [field.annotation]
        for kind in kinds:
            kinds += get_args(kind)
            if isinstance(kind, type) and issubclass(kind, Section):
                yield from keys_of(kind)


def test_every_study_key_is_in_the_reference():
    groups = [f"trialfleet.{role}" for role in ("forecasters", "allocators", "evaluators", "proposers")]
    plugins = [
        point.load() for group in groups for point in entry_points(group=group) if point.name != "function"
    ]
    keys = {key for section in (StudySpec, GatewaySettings, *plugins) for key in keys_of(section)}
    assert missing_from_the_reference(keys) == []


def test_every_command_and_flag_is_in_the_reference():
    assert [name for name in COMMANDS if f"`{name}" not in (ROOT / "docs/commands.md").read_text()] == []
    root = get_command(app)
    flags = {
        flag
        for command in (root, *root.commands.values())
        for parameter in command.params
        for flag in parameter.opts
        if flag.startswith("-")
    }
    assert missing_from_the_reference(flags) == []
