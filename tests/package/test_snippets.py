"""The Python snippets of the README and the docs run, each page's in order and in one namespace."""

import re
from pathlib import Path

import pytest
from tiny_bert import checkpoint
from training_runs import labelled_rows, write_csv

ROOT = Path(__file__).parents[2]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def snippets(page):
    """Each is moved down to its own line, so that a traceback points into the page."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if snippets(page)]


def readers_own():
    """What the PyTorch pages take the reader to have already."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    ids = torch.tensor([[101, 2053, 102, 0], [101, 2748, 999, 102]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([0, 1])}
    return {"model": transformers.BertModel(config), "batches": [transformers.BatchEncoding(batch)]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    code = "".join(snippets(page))
    if MODEL in code:
        checkpoint(MODEL)
    if "import jax" in code:
        pytest.importorskip("jax")
    names = readers_own() if "torch" in code else {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    write_csv(tmp_path / "tickets.csv", ["text", "label"], labelled_rows(30))
    for snippet in snippets(page):
        exec(compile(snippet, page, "exec"), names)
