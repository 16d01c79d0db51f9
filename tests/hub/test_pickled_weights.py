"""A folder whose weights are only a pytorch_model.bin."""

import sys

import pytest
from support.closeness import assert_all_same_bits
from support.packages import needs
from support.tiny_bert import tiny_bert

from rawkernels.model import Bert

torch = needs("torch")


def pickled(folder, dtype="float32", more=None, **options):
    """Gives the weights that were in the safetensors file."""
    from safetensors.torch import load_file

    tiny_bert("numpy", "classify", model_type="deberta-v2").save_pretrained(folder, dtype)
    expected = Bert.from_pretrained(folder, backend="numpy").state_dict()
    tensors = load_file(folder / "model.safetensors") | {"position_ids": torch.arange(4), **(more or {})}
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return expected


@pytest.mark.parametrize(("dtype", "zipped"), [("float32", False), ("float16", True), ("bfloat16", True)])
def test_it_gives_what_safetensors_would(tmp_path, dtype, zipped):
    expected = pickled(tmp_path, dtype, _use_new_zipfile_serialization=zipped)
    assert_all_same_bits(Bert.from_pretrained(tmp_path, backend="numpy").state_dict(), expected)


def test_nothing_in_it_is_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    pickled(tmp_path, more={"extra": Maker()})
    with pytest.raises(ValueError, match="one that holds code"):
        Bert.from_pretrained(tmp_path, backend="numpy")
    assert not (tmp_path / "made").exists()


def test_its_tensors_are_checked_like_any(tmp_path):
    pickled(tmp_path, more={"classifier.bias": torch.zeros(5, dtype=torch.int8)})
    with pytest.raises(ValueError, match=r"classifier\.bias has type torch\.int8"):
        Bert.from_pretrained(tmp_path, backend="numpy")


def test_without_pytorch_the_extra_is_named(tmp_path, monkeypatch):
    pickled(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(FileNotFoundError, match=r"\.\[torch\]"):
        Bert.from_pretrained(tmp_path, backend="numpy")
