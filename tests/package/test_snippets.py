"""The snippets of the README and the docs run, each page's in order.

Python runs as it stands. A `rawkernels` command runs for two steps, with a tiny model for each on the hub.
A block whose fence names a file is that file.
Commands that install, test or benchmark are only checked to name what exists.
"""

import importlib.util
import io
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from support.packages import needs
from support.tiny_bert import checkpoint
from support.training_runs import labelled_rows, small_run, write_csv

import rawkernels as rk
from rawkernels.model import train
from rawkernels.model._cli import main
from rawkernels.model._hub import folder as _hub
from rawkernels.model._tasks._settings import SIZES

ROOT = Path(__file__).parents[2]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAGES = ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))


def snippets(page, language="python"):
    """Each is moved down to its own line, so that a traceback points into the page."""
    text = page.read_text()
    blocks = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def pages_with(language):
    pages = [page for page in PAGES if snippets(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def readers_own():
    """What the PyTorch pages take the reader to have already."""
    torch, transformers = needs("torch"), needs("transformers")
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    ids = torch.tensor([[101, 2053, 102, 0], [101, 2748, 999, 102]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([0, 1])}
    return {"model": transformers.BertModel(config), "batches": [transformers.BatchEncoding(batch)]}


def add_trained_model(page, stand_in):
    """For the page that starts where training has ended."""
    if page.name == "inference.md":
        shutil.copytree(stand_in, "tickets")
        rows = [(number, *row) for number, row in enumerate(labelled_rows(12))]
        for name in "new.csv", "test.csv":
            write_csv(Path(name), ["ID", "text", "label"], rows)


@pages_with("python")
def test_the_python_of_a_page_runs(page, stand_in, tmp_path, monkeypatch):
    code = "".join(snippets(page))
    if MODEL in code:
        checkpoint(MODEL)
    if "import jax" in code:
        needs("jax")
    names = readers_own() if "torch" in code else {}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    write_csv(tmp_path / "tickets.csv", ["text", "label"], labelled_rows(30))
    add_trained_model(page, stand_in)
    for snippet in snippets(page):
        exec(compile(snippet, page, "exec"), names)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    settings = small_run(tmp_path_factory.mktemp("hub"), max_steps=1, max_length=None)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "num_hidden_layers": 1}
    settings["config"].write_text(json.dumps({"model_type": "bert", **sizes}))
    return Path(train(**settings)["out"])


@pytest.fixture
def readers_files(stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAWKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("RAWKERNELS_BACKEND", "numpy")
    monkeypatch.setattr(_hub, "download", lambda *_, **__: stand_in)
    monkeypatch.setitem(SIZES, "base", (1, 64))
    rows = list(labelled_rows(120))
    for name in "tickets.csv", "new-tickets.csv", "new.csv":
        write_csv(tmp_path / name, ["text", "label"], rows[:12])
    for name in "pairs.tsv", "dev.tsv":
        Path(name).write_text("premise\thypothesis\tlabel\napple\tpear\tyes\napple\tsalt\tno\n")
    Path("data.csv").write_text(Path("tickets.csv").read_text())
    Path("corpus").mkdir()
    for name in "corpus/a.txt", "texts.txt":
        Path(name).write_text("\n".join(text for text, _ in rows))


def run_rawkernels(words, capsys):
    if "--backend" in words:
        try:
            rk.get_backend(words[words.index("--backend") + 1])
        except rk.BackendUnavailableError as error:
            pytest.skip(str(error))
    status = main([*words, "--max-steps", "2"] if words[0] == "train" else words)
    said = capsys.readouterr().err
    assert status == 0 or ("--pin" in words and "expected cuda" in said), said


def check_names(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    match words:
        case ["pip", "install", *rest]:
            (named,) = re.findall(r"\.\[(.*?)\]", " ".join(rest))
            assert set(named.split(",")) <= set(extras)
        case ["python", "-m", module, *_]:
            assert importlib.util.find_spec(module)
        case ["python" | "pytest", *rest] | ["./rk", "test", *rest]:
            assert all((ROOT / word).exists() for word in rest if "/" in word)
        case [program, *_]:
            assert (ROOT / program).is_file(), f"{program} is neither run nor checked here"


@pages_with("sh")
def test_the_commands_of_a_page_run(page, stand_in, readers_files, monkeypatch, capsys):
    add_trained_model(page, stand_in)
    samples = dict(re.findall(r"^```\w+ (\S+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    for name, sample in samples.items():
        Path(name).write_text(sample)
    for line in "".join(snippets(page, "sh")).splitlines():
        # Ranks have tests of their own.
        words = shlex.split(re.sub(r"^mpiexec -n \d+ |^(\w+=\S+ )+", "", line), comments=True)
        if words[:1] == ["echo"]:
            monkeypatch.setattr("sys.stdin", io.StringIO(words[1]))
            words = words[3:]
        if words[:1] in (["rawkernels"], ["./rk"]) and words[1] != "test":
            run_rawkernels(words[1:] + ["--held-out", "0"] * any(word in samples for word in words), capsys)
        else:
            check_names(words)
