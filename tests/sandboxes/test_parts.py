"""Output, placeholders and work folders, with no program running."""

import os
import re
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialfleet_core.errors import Fault
from trialfleet_core.study.pinned import MAX_FILE_BYTES
from trialfleet_workers.programs.placeholders import fill
from trialfleet_workers.sandboxes.output import KEPT_BYTES, Mask, Output
from trialfleet_workers.sandboxes.workspace import File, UnusableFiles, workspace_in

PATTERN = re.compile(r"a=\s*(\d+)", re.MULTILINE)


def fed(output, data, cuts):
    for start, end in pairwise([0, *sorted(cuts), len(data) + max(cuts, default=0)]):
        output.feed(data[start:end])
    output.close()
    return output


@given(st.lists(st.sampled_from(["a=", "1", "2", " ", "\n", "\r", "é"])), st.lists(st.integers(0, 40)))
def test_the_last_line_and_match_do_not_depend_on_how_output_arrives(pieces, cuts):
    text = "".join(pieces)
    output = fed(Output(patterns={"a": PATTERN}), text.encode(), cuts)
    lines = [line for line in text.splitlines() if line.strip()]
    assert output.last_line.decode().strip() == (lines[-1].strip() if lines else "")
    assert list(output.matches.values()) == [found for line in lines for found in PATTERN.findall(line)][-1:]
    assert output.kept() == text.encode()


@given(
    st.integers(-20, 20),
    st.integers(-20, 20),
    st.sampled_from([0, 5, 30, 10**5]),
    st.lists(st.integers(0, 10**5)),
)
def test_no_part_of_a_secret_is_kept_wherever_the_log_is_cut(before, after, gap, cuts):
    data = b"QRSTUVWXYZ".join([b"." * (KEPT_BYTES + before), b"." * gap, b"." * (KEPT_BYTES + after)])
    kept = fed(Output(Mask(["QRSTUVWXYZ"])), data, cuts).kept()
    assert not re.search(b"[Q-Z]", kept)
    assert len(kept) < 2 * KEPT_BYTES + 100


@given(st.text(), st.text(alphabet="ab -=\"'"))
def test_a_value_is_put_in_place_as_it_is(value, around):
    assert fill([f"{around}{{x}}{around}"], {"X": value, "seed": 1}) == [around + value + around]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{}/out", ""])
def test_a_pinned_path_cannot_leave_the_work_folder(tmp_path, name):
    with workspace_in(tmp_path) as workspace, pytest.raises(Fault, match="not inside"):
        workspace.write(name.format(tmp_path), File(b""))


def test_a_file_too_large_to_pin_is_not_read_back(tmp_path):
    with workspace_in(tmp_path) as workspace:
        workspace.write("sparse", File(b""))
        os.truncate(workspace.work / "sparse", MAX_FILE_BYTES + 1)
        with pytest.raises(UnusableFiles):
            workspace.read_back()


def test_folders_nested_deeper_than_python_recurses_are_removed(tmp_path):
    with workspace_in(tmp_path) as workspace:
        subprocess.run(["mkdir", "-p", "d/" * 1100], cwd=workspace.work, check=True)
    assert list(tmp_path.iterdir()) == []
