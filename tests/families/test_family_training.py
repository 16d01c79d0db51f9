"""The newer families in runs of every task, from folders with their own kinds of tokenizer."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_all_same_bits, assert_close
from support.conformance import needs_features
from support.hardships import guarded, poisoned
from support.layer_reference import MEMORY_FLAGS
from support.packages import needs
from support.peers import needs_peer, peer_class
from support.task_runs import crash_after, task_file, task_run
from support.tiny_bert import NEWER_TYPES, features_of, gradients, random_batch, tiny_bert
from support.tiny_tokenizers import tokenizer_folder
from support.training_runs import assert_same_run, losses, small_run, weights
from support.transformers_models import IS_VERSION_4

from rawkernels.model import Bert, Pipeline, evaluate, predict, train
from rawkernels.model._tasks import TASK_NAMES
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.job import prepare

ROLES = {"pad_token": "<pad>", "mask_token": "<mask>"}
TOKENIZERS = {
    "modernbert": {"kind": "BPE", "settings": ROLES},
    "deberta-v2": {"kind": "SentencePiece"},
    "mpnet": {"kind": "Unigram", "settings": {"tokenizer_class": "PreTrainedTokenizerFast", **ROLES}},
    "eurobert": {"kind": "BPE", "settings": ROLES},
    "qwen3": {"kind": "BPE", "settings": ROLES, "bare": True},  # it adds no token to a text
}
TEXTS = ["the apple and a very secret agent", "salt"]
each_type = pytest.mark.parametrize("model_type", NEWER_TYPES)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder_of(model_type, limit=160):
        folder, tokenizer = tmp_path_factory.mktemp(model_type), tmp_path_factory.mktemp("tokenizer")
        pad = {"qwen3": None, "deberta-v2": 0}.get(model_type, 1)
        changes = {"vocab_size": 400, "pad_token_id": pad, "max_position_embeddings": limit}
        tiny_bert("numpy", None, model_type=model_type, **changes).save_pretrained(folder)
        for path in tokenizer_folder(tokenizer, model_type=model_type, **TOKENIZERS[model_type]).iterdir():
            if path.name != "config.json":
                path.rename(folder / path.name)
        return folder

    return folder_of


@pytest.fixture
def run_of(backend, folder_of, tmp_path):
    def run_of(model_type, task, **changes):
        if backend.name == "sycl":
            pytest.skip("On a CPU, NumPy tries these runs; other tests try SYCL's kernels")
        needs_features(backend, *features_of(model_type))
        settings = {"config": None, "model": folder_of(model_type), "backend": backend, "max_length": 40}
        return task_run(tmp_path, task, **settings | changes)

    return run_of


def peer_outputs(folder, head, *texts):
    peer, report = peer_class(head).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    batch = transformers.AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    if IS_VERSION_4:  # whose tokenizers give them unless a folder says otherwise
        batch.pop("token_type_ids", None)
    with torch.no_grad():
        return peer(**batch)[0].numpy(), batch["input_ids"].numpy(), batch["attention_mask"].numpy()


@pytest.mark.parametrize(
    ("model_type", "task"),
    [(name, task) for name in NEWER_TYPES for task in TASK_NAMES if (name, task) != ("qwen3", "mlm")],
)
def test_each_task_trains_saves_and_answers_as_transformers_does(backend, run_of, model_type, task):
    settings = run_of(model_type, task, max_steps=2, held_out=0.2)
    assert np.isfinite(train(**settings)["eval_loss"])
    before, trained = (
        Bert.from_pretrained(settings[key], None, backend="numpy").state_dict() for key in ("model", "out")
    )
    for name, weight in before.items():
        assert name.startswith("head.") or (trained[name] != weight).any(), name

    needs_peer(model_type)
    texts = [TEXTS, TEXTS[::-1]] if task == "rerank" else [TEXTS]
    expected, ids, mask = peer_outputs(settings["out"], task, *texts)
    pipeline = Pipeline(settings["out"], backend=backend)
    if task == "embed":
        means = (expected * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
        assert_close("vectors", pipeline.embed(TEXTS), means, 1e-4)
    elif task in ("mlm", "tag"):
        logits = Bert.from_pretrained(settings["out"], task, backend=backend)(ids, mask)
        assert_close("logits", backend.to_numpy(logits)[mask == 1], expected[mask == 1], 1e-4)
        assert task == "mlm" or len(list(pipeline.predict(TEXTS))) == len(TEXTS)
    else:
        answers = pipeline.predict(list(zip(*texts, strict=True)) if task == "rerank" else TEXTS)
        if task == "rerank":
            expected = 1 / (1 + np.exp(-expected))
        actual = [[answer.score] if task in ("regress", "rerank") else answer.logits for answer in answers]
        assert_close("answers", np.array(actual), expected, 1e-4)


@pytest.mark.parametrize("model_type", ["deberta-v2", "qwen3"])
def test_a_model_with_no_table_of_positions_takes_texts_past_its_limit(run_of, tmp_path, model_type):
    def assert_as_in_sentence_transformers(folder):
        expected = needs("sentence_transformers").SentenceTransformer(str(folder), device="cpu").encode(texts)
        assert_close("vectors", Pipeline(folder, backend=settings["backend"]).embed(texts), expected, 1e-4)

    settings, texts = run_of(model_type, "embed", max_steps=1, lr=1e-9, held_out=0), [" ".join(TEXTS * 9)]
    short = settings["model"] = shutil.copytree(settings["model"], tmp_path / "short")
    limits = {"max_position_embeddings": 12, "max_relative_positions": -1}
    (short / "config.json").write_text(json.dumps(json.loads((short / "config.json").read_text()) | limits))
    train(**settings)
    ids = random_batch(None, [40])[0]
    expected = peer_class(None).from_pretrained(short)(torch.tensor(ids))[0].detach()
    assert_close("hidden", Bert.from_pretrained(settings["out"], None, backend="numpy")(ids), expected, 1e-4)
    assert_as_in_sentence_transformers(settings["out"])

    shutil.copy(short / "config.json", settings["out"])
    (settings["out"] / "sentence_bert_config.json").write_text('{"max_seq_length": 30}')
    assert_as_in_sentence_transformers(settings["out"])


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_reranker_is_saved_without_a_chat_template_and_refused_with_one(run_of, tmp_path, file):
    template, pairs = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}", [tuple(TEXTS)]
    settings = run_of("qwen3", "rerank", max_steps=1, held_out=0)
    start = settings["model"] = shutil.copytree(settings["model"], tmp_path / "start")
    (start / file).write_text(json.dumps(ROLES | {"chat_template": template}) if "json" in file else template)
    train(**settings)
    expected = needs("sentence_transformers").CrossEncoder(str(settings["out"]), device="cpu").predict(pairs)
    (answer,) = predict(settings["out"], pairs, backend=settings["backend"])
    assert_close("score", [answer.score], expected, 1e-4)
    shutil.copy(start / file, settings["out"])
    with pytest.raises(ValueError, match="chat_template"):
        predict(settings["out"], pairs, backend=settings["backend"])


def test_a_head_without_a_bias_is_saved_in_the_users_units(backend, run_of, tmp_path):
    data = task_file(tmp_path, "regress", 12)
    settings = run_of("qwen3", "regress", max_steps=2, eval=data)
    trained = train(**settings)["eval_mae"]
    assert evaluate(settings["out"], data, backend=backend)["eval_mae"] == pytest.approx(trained, 1e-4)


def test_qwen3_is_refused_for_masked_lm(folder_of, tmp_path):
    with pytest.raises(ValueError, match="qwen3 sees no later token"):
        train(**task_run(tmp_path, "mlm", config=None, model=folder_of("qwen3")))
    assert not (tmp_path / "out").exists()


@each_type
def test_a_seeded_run_repeats_though_it_is_killed_and_resumed(run_of, tmp_path, model_type):
    settings = run_of(model_type, "classify", save_every=2, max_steps=4, dropout=0.1)
    train(**settings | {"out": tmp_path / "unbroken"})
    crash_after(3, **settings)
    train(**settings, resume=True)
    assert_same_run(settings["out"], tmp_path / "unbroken")


@each_type
def test_parts_give_the_whole_batchs_weights(run_of, tmp_path, model_type):
    settings = run_of(model_type, "classify", dropout=0.0, lr=1e-4, max_steps=2, held_out=0)
    for parts in 1, 3:
        train(**settings | {"accumulate": parts, "out": tmp_path / str(parts)})
    assert_close("weights", weights(tmp_path / "3"), weights(tmp_path / "1"), 1e-5)


@each_type
@pytest.mark.parametrize(
    "frozen", [("embeddings", "layers.0"), ("layers.1",), ("embeddings", "layers")], ids=str
)
def test_memory_flags_packing_and_freezing_change_no_gradient(backend, model_type, frozen):
    def after_backward(bert, *arguments, **keywords):
        bert(*arguments, **keywords)
        bert.backward()
        return gradients(bert)

    needs_features(backend, *features_of(model_type))
    make = functools.partial(tiny_bert, backend, "classify", "float32", model_type, num_hidden_layers=3)
    ids, mask, labels = random_batch("classify")
    expected = after_backward(make(), ids, mask, labels)
    lean = make(**dict.fromkeys(MEMORY_FLAGS, True)).freeze(*frozen)
    packed = {"input_ids": ids[mask], "labels": labels, "lengths": mask.sum(1)}
    with poisoned(backend):
        actual = after_backward(copy.deepcopy(lean), **packed)
    for name, gradient in actual.items():
        assert_close(name, gradient, expected[name] * (name not in lean.frozen), 1e-5)
    with guarded(backend):
        assert_all_same_bits(after_backward(copy.deepcopy(lean), **packed), actual)


def test_mpnet_from_scratch_refuses_a_tokenizer_that_pads_with_another_id(folder_of, tmp_path):
    sources = {"config": folder_of("mpnet") / "config.json", "tokenizer": folder_of("deberta-v2")}
    with pytest.raises(ValueError, match="--tokenizer: got the padding id 0, expected 1 for mpnet"):
        train(**task_run(tmp_path, "mlm", **sources))


def test_modernbert_pretrains_from_a_config(backend, tmp_path):
    needs_features(backend, *features_of("modernbert"))
    settings = small_run(tmp_path, "mlm", "modernbert", backend=backend, max_steps=24, lr=3e-3, dropout=0.0)
    train(**settings)
    first, last = np.array_split([loss for _, loss in losses(settings["out"])], 6)[::5]
    assert last.mean() < 0.9 * first.mean()
    expected, ids, mask = peer_outputs(settings["out"], "mlm", TEXTS)
    logits = Bert.from_pretrained(settings["out"], backend="numpy")(ids, mask)
    assert_close("logits", logits[mask == 1], expected[mask == 1], 1e-4)


@pytest.mark.parametrize("task", ["classify", "tag", "embed"])
def test_a_limit_of_8192_tokens_reserves_only_what_the_data_needs(backend, run_of, folder_of, task):
    def reserved(limit):
        changes = {"model": folder_of("modernbert", limit), "max_length": None}
        job = prepare(Settings(**run_of("modernbert", task, **changes)), backend)
        assert job.settings.max_length == limit
        job.reserve(1)
        return job.bert._runner.workspace.size

    assert reserved(8192) == reserved(160) > 0
