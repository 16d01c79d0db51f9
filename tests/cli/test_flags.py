import inspect
import pydoc

import pytest

from rawkernels.model import train
from rawkernels.model._cli import commands, main


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--label y", {"label_column": "y"}),
        ("--la=y --pa b --te a --c x", None),
        ("--la=y --pa b --te a", {"label_column": "y", "pair_column": "b", "text_column": "a"}),
        ("--label-sep ; --pat 2 --ten", {"label_separator": ";", "patience": 2, "tensorboard": True}),
        ("-- --la", {"data": "--la"}),
    ],
)
def test_the_first_releases_abbreviations_keep_their_meaning(monkeypatch, typed, expected):
    got = {}
    monkeypatch.setattr(commands, "train", lambda **settings: got.update(settings))
    if expected is None:
        with pytest.raises(SystemExit):
            main(["train", *typed.split()])
    else:
        assert main(["train", *typed.split()]) == 0
        assert got == {"data": None} | expected


@pytest.mark.parametrize("command", ["train", "predict", "embed", "evaluate", "profile", "tune"])
def test_help_says_what_each_flag_takes(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    said = capsys.readouterr().out
    assert "NAME" not in said.replace("--prompt NAME", "") and ("FILE" in said or "FOLDER" in said)


def test_trains_settings_show_in_its_signature_and_help():
    assert inspect.signature(train).parameters["batch_size"].default == 32
    assert "freeze_layers: do not train the embeddings" in pydoc.render_doc(train)
