"""A model folder and a stopped run in format 1, which later versions must read and write alike.

They are in tests/golden/run. The run fine-tunes `model` with SETTINGS, and was stopped after its second step.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from support.training_runs import losses

from rawkernels.model import Bert, train
from rawkernels.model._training.run_folder import CHECKPOINT, HISTORY, RECORD, RunFolder

STORED = Path(__file__).parents[1] / "golden" / "run"
SETTINGS = {"data": STORED / "data.csv", "model": STORED / "model", "dtype": "fp32", "quiet": True}
SETTINGS |= {"batch_size": 8, "max_steps": 6, "lr": 0.02}


def layout(path):
    with safe_open(path, "numpy") as file:
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
        about = file.metadata()
        shapes = {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in tensors.items()}
    return shapes, about | {"position": sorted(json.loads(about.get("position", "{}")))}


def test_the_stored_run_resumes_as_it_would_have_gone_on(backend, tmp_path):
    out = shutil.copytree(STORED / "stopped", tmp_path / "out")
    train(**SETTINGS, backend=backend, out=out, cache_dir=tmp_path / "cache", resume=True)
    before = (STORED / "stopped" / HISTORY).read_text()
    assert (out / HISTORY).read_text().startswith(before)  # a new start would have other speeds
    np.testing.assert_allclose(losses(out), losses(STORED / "unbroken"), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("special_tokens_map.json", {"cls_token": "[MASK]"}),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer", "model_max_length": 16}),
    ],
)
def test_it_keeps_its_tokens_where_a_new_run_would_get_others(tmp_path, name, content):
    out, model = (shutil.copytree(STORED / each, tmp_path / each) for each in ("stopped", "model"))
    (model / name).write_text(json.dumps(content))  # the run's record holds no digest of these
    train(**SETTINGS | {"model": model}, backend="numpy", out=out, cache_dir=tmp_path / "cache", resume=True)
    np.testing.assert_allclose(losses(out), losses(STORED / "unbroken"), rtol=1e-4)


def test_a_new_checkpoint_has_the_stored_layout(tmp_path, monkeypatch):
    out, seen = tmp_path / "out", []

    def save_and_look(*arguments, save=RunFolder.save_checkpoint):
        save(*arguments)
        seen.append(layout(out / CHECKPOINT))

    monkeypatch.setattr(RunFolder, "save_checkpoint", save_and_look)
    train(**SETTINGS, backend="numpy", out=out, cache_dir=tmp_path / "cache", save_every=2)
    record = json.loads((out / RECORD).read_text())
    del seen[0][1]["crc32"], record["settings"]["--tokenizer"]["files"]  # which readers may do without
    assert record["settings"]["DATA"].pop("rules") == 2  # a record without them has the first
    assert seen[0] == layout(STORED / "stopped" / CHECKPOINT)
    stored = json.loads((STORED / "stopped" / RECORD).read_text())
    unset = dict.fromkeys(record["settings"])  # as the settings that came later are here
    assert record == stored | {"settings": unset | stored["settings"]}


@pytest.mark.parametrize(("name", "read"), [("model.safetensors", bytes), ("config.json", json.loads)])
def test_the_stored_model_is_saved_as_it_was(tmp_path, name, read):
    Bert.from_pretrained(STORED / "model", backend="numpy").save_pretrained(tmp_path)
    assert read((tmp_path / name).read_bytes()) == read((STORED / "model" / name).read_bytes())
