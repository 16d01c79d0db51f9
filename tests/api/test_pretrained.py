import functools
import json
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from support.closeness import assert_close, assert_same_bits
from support.hardships import at_most
from support.tiny_bert import checkpoint, flat, random_batch, tiny_bert, tiny_config

import rawkernels as rk
from rawkernels.model import Bert
from rawkernels.model._hub.folder import open_weights, read_tensor

TEXTS = ["A wrong gradient is the worst fault that a kernel can have.", "Speed comes next."]
CLASSIFIER = "BertForSequenceClassification"


@functools.cache
def expected_states(folder):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)(**batch)[0]
    return batch["input_ids"], batch["attention_mask"], hidden * batch["attention_mask"][..., None]


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"])
def test_real_checkpoints_give_transformers_hidden_states(backend, name):
    ids, mask, expected = expected_states(checkpoint(name))
    bert = Bert.from_pretrained(checkpoint(name), backend=backend)
    assert not bert.training and not bert.initialized
    np.testing.assert_allclose(backend.to_numpy(bert.encode(ids, mask)), expected, rtol=0, atol=1e-4)


def test_saved_on_one_back_end_and_loaded_on_another(backend, dtype, tmp_path):
    bert = Bert(
        tiny_config(), "classify", label_names=["007", "NA", "é"], backend=backend, dtype=dtype, seed=3
    )
    bert.save_pretrained(tmp_path / "first")
    (tmp_path / "first" / "tokenizer.json").write_text("{}")
    Bert.from_pretrained(tmp_path / "first", backend="numpy").save_pretrained(tmp_path / "second")
    loaded = Bert.from_pretrained(tmp_path / "second", backend=backend, dtype=dtype)
    assert (loaded.config, loaded.head, loaded.label_names) == (bert.config, "classify", ("007", "NA", "é"))
    files = sorted(path.name for path in (tmp_path / "second").iterdir())
    assert files == ["config.json", "model.safetensors", "tokenizer.json"]
    batch = random_batch(None)[:2]
    assert_same_bits("logits", *(backend.to_numpy(model.eval().logits(*batch)) for model in (loaded, bert)))


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_folder_from_transformers(tmp_path, stored):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
    peer = transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=67, **sizes)).to(stored)
    peer.save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ids = random_batch(None)[0]
    expected = peer.float().eval()(torch.tensor(ids)).logits.detach()
    assert_close("logits", Bert.from_pretrained(tmp_path, backend="numpy").logits(ids), expected, 1e-4)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_16_bit_weights_are_widened_exactly(tmp_path, backend, stored):
    original = Bert(tiny_config(), "mlm", backend="numpy")
    original.params["embeddings.words"][1, :3] = 6e-8, -60_000, 1e-39  # two are subnormal in one type
    original.save_pretrained(tmp_path, dtype=stored)
    loaded = Bert.from_pretrained(tmp_path, backend=backend).state_dict()
    for name, weight in original.state_dict().items():
        np.testing.assert_array_equal(loaded[name], weight.astype(stored).astype(np.float32), strict=True)


def test_a_head_starts_afresh_only_where_it_must(tmp_path):
    Bert(tiny_config(), "classify", label_names=["a", "b", "c"], backend="numpy").save_pretrained(tmp_path)
    load = functools.partial(Bert.from_pretrained, tmp_path, backend="numpy")
    assert load(num_labels=3).initialized == load(label_names=["a", "b", "c"]).initialized == ()
    for labels in {"num_labels": 4}, {"label_names": ["c", "b", "a"]}:
        assert load(**labels).initialized == ("head.out_w", "head.out_b")
    assert load(head=None).initialized == ()
    assert {name.split(".")[0] for name in load(head="mlm").initialized} == {"head"}
    assert load(hidden_dropout_prob=0.3).config.hidden_dropout_prob == 0.3


@functools.cache
def saved_model():
    return tiny_bert("numpy", "mlm")


def edit_config(**changes):
    def spoil(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return spoil


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-20])


def written(name, contents):
    return lambda folder: (folder / name).write_bytes(contents)


def stored_as(dtype):
    def spoil(folder):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        safetensors.numpy.save_file(
            {k: v.astype(dtype) for k, v in tensors.items()}, folder / "model.safetensors"
        )

    return spoil


def indexed(shard):
    """The weights move to a file beside the folder, and an index names `shard`."""

    def spoil(folder):
        (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
        index = {"weight_map": {"any": shard(folder) if callable(shard) else shard}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    return spoil


def overgrown(name):
    return lambda folder: ((folder / name).touch(), os.truncate(folder / name, 2**31))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edit_config(model_type="albert"), "model_type: got 'albert'"),
        (edit_config(position_embedding_type="relative_key"), "position_embedding_type: got 'relative_key'"),
        (edit_config(is_decoder=True), "is_decoder: got True"),
        (edit_config(tie_word_embeddings=False), "tie_word_embeddings: got False"),
        (edit_config(vocab_size=70), r"word_embeddings.weight has shape \[67, 64\], expected \[70, 64\]"),
        (edit_config(num_hidden_layers=3), "found no tensor bert.encoder.layer.2"),
        (edit_config(vocab_size=2**22, hidden_size=2**15), r"expected \[4194304, 32768\] from config.json"),
        (edit_config(num_hidden_layers=10**12), "config.json: num_hidden_layers: .* expected at most 1024"),
        (edit_config(hidden_size="64"), "config.json: hidden_size: got '64', expected an integer"),
        (edit_config(vocab_size=float("inf")), "config.json: vocab_size: got inf"),
        (edit_config(layer_norm_eps=float("nan")), "config.json: layer_norm_eps: got nan"),
        (edit_config(initializer_range=10**400), "config.json: initializer_range: .* float32 can hold"),
        (edit_config(hidden_act=["gelu"]), r"config.json: hidden_act: got \['gelu'\]"),
        (edit_config(architectures=5), "architectures: got 5"),
        (edit_config(architectures=[CLASSIFIER], num_labels=10**12), "num_labels: .* at most 4194304"),
        (edit_config(architectures=[CLASSIFIER], id2label={"1": "a"}), "id2label: got"),
        (written("config.json", b"[" * 10**5), "config.json: got a damaged file"),
        (overgrown("config.json"), "config.json: got 2,147,483,648 bytes"),
        (overgrown("vocab.txt"), "vocab.txt: got 2,147,483,648 bytes"),
        (written("model.safetensors", b"\xff" * 64), "model.safetensors: got a damaged"),
        (written("model.safetensors", pickle.dumps({})), "model.safetensors: got a damaged"),
        (stored_as("int8"), "has type I8, expected 16, 32 or 64-bit floats"),
        (indexed("../outside.safetensors"), "expected a .safetensors file in this folder"),
        (indexed(lambda folder: str(folder.parent / "outside.safetensors")), "file in this folder"),
        (indexed("pytorch_model.bin"), "expected a .safetensors file"),
        (indexed(None), "got the shard None"),
        (indexed("absent.safetensors"), "found no absent.safetensors"),
        (cut_short("config.json"), "config.json: got a damaged file"),
        (cut_short("model.safetensors"), "model.safetensors: got a damaged or partial file"),
        (
            lambda folder: (folder / "model.safetensors").unlink(),
            "found no model.safetensors or pytorch_model.bin",
        ),
        (lambda folder: (folder / "config.json").unlink(), "found no config.json"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "pytorch_model.bin: got a damaged file",
        ),
        (lambda folder: folder.rename(folder.with_name("elsewhere")), "neither a folder nor a name"),
    ],
)
def test_bad_folders_are_explained_before_anything_is_allocated(tmp_path, spoil, message):
    saved_model().save_pretrained(tmp_path / "model")
    spoil(tmp_path / "model")
    with at_most(rk.get_backend("numpy"), 0), pytest.raises((OSError, ValueError), match=message):
        Bert.from_pretrained(tmp_path / "model", backend="numpy")


def test_weights_that_are_cut_short_while_they_are_read(tmp_path):
    saved_model().save_pretrained(tmp_path)
    name, file = open_weights(tmp_path).popitem()
    os.truncate(tmp_path / "model.safetensors", 0)
    with pytest.raises(OSError, match=f"{name} could not be read"):
        read_tensor(tmp_path, file, name)


def test_only_the_models_own_files_are_saved_with_it(tmp_path):
    folder = tmp_path / "model"
    saved_model().save_pretrained(folder)
    for name in "private", "merges.txt":
        (tmp_path / name).write_text(name)
    (folder / "vocab.txt").symlink_to(tmp_path / "private")
    (folder / "merges.txt").symlink_to(tmp_path / "merges.txt")
    os.mkfifo(folder / "tokenizer.json")
    with pytest.warns(UserWarning, match="vocab.txt links to .*private"):
        Bert.from_pretrained(folder, backend="numpy").save_pretrained(tmp_path / "again")
    assert sorted(os.listdir(tmp_path / "again")) == ["config.json", "merges.txt", "model.safetensors"]


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    bert = tiny_bert("numpy", "mlm")
    bert.save_pretrained(tmp_path)

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(OSError, match="No space left"):
        tiny_bert("numpy", "classify").save_pretrained(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    loaded = Bert.from_pretrained(tmp_path, backend="numpy")
    assert_same_bits("weights", flat(loaded.state_dict()), flat(bert.state_dict()))
