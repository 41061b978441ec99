import os
from pathlib import Path
from unittest import mock

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook/tuning.ipynb"


def test_the_notebook_runs_in_a_real_kernel(desk):
    notebook = nbformat.read(NOTEBOOK, 4)
    folders = {name: str(desk.folder / name) for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    with mock.patch.dict(os.environ, desk.env | folders, clear=True):
        NotebookClient(notebook, resources={"metadata": {"path": desk.folder}}).execute()
    progress, summary, plot, table, by_hand = (
        output.data["text/html"]
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        if "data" in output
    )
    assert '<progress value="16" max="16">' in progress and "is finished" in progress
    assert "Best option: loss" in summary and "pruned" in summary
    assert "&lt;svg" in plot and "<th>rate</th>" in table
    assert "is finished: 2 evaluations" in by_hand and "Best in [memory]" in by_hand
