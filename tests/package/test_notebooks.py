"""The notebooks run from top to bottom. Each asserts what its text claims."""

from pathlib import Path

import pytest
from support.packages import needs
from support.tiny_bert import checkpoint

import rawkernels as rk

nbclient, nbformat = needs("nbclient"), needs("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_its_outputs_and_runs(path, tmp_path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not [output for cell in code for output in cell.outputs if output.output_type == "error"]

    for name in "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2":
        if any(name in cell.source for cell in code):
            checkpoint(name)
    if "jax" in path.stem:
        needs("jax")
    if "kernel" in path.stem and rk.get_backend().name == "numpy":
        pytest.skip("Editing a kernel needs the CUDA or the SYCL back end")
    nbclient.NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()
