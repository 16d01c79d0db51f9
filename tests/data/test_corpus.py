"""From a corpus to masked batches."""

import gzip
import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from support.tiny_bert import checkpoint
from support.training_runs import labelled_rows, small_run

from rawkernels.model import train
from rawkernels.model._core.messages import InputError
from rawkernels.model._data import files, token_cache
from rawkernels.model._data.batches import UNSCORED, Batches, LabelledTexts, MaskedText
from rawkernels.model._data.columns import Example, Reading
from rawkernels.model._data.corpus import Corpus
from rawkernels.model._data.token_cache import cached_tokenizer, cached_tokens
from rawkernels.model._hub.tokenizer import Tokenizer

TEXTS = [text for text, _ in labelled_rows(400)]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(lambda: TEXTS, 200)


def documents(path):
    pieces = Corpus(path, Reading()).pieces()
    return "".join(piece.text + "\0" * piece.ends_document for piece in pieces).split("\0")[:-1]


def tokens_of(path, tokenizer, cache):
    return cached_tokens(Corpus(path, Reading()), tokenizer, cache)


def test_a_folder_gives_its_documents_in_order(tmp_path, caplog):
    (tmp_path / "more").mkdir()
    (tmp_path / "a.txt").write_bytes("\r\none\r\ntwo\r\n \r\n\r\nthree\r\n".encode("utf-16"))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"four\nfive\n\n"))
    (tmp_path / "more" / "c.jsonl").write_text(json.dumps({"id": 1, "content": "six\n\nseven"}))
    (tmp_path / "picture.png").write_bytes(b"\x89PNG")
    (tmp_path / ".hidden").write_text("no")
    assert documents(tmp_path) == ["one\ntwo", "three", "four", "five", "six\n\nseven"]
    assert "passed over 1 file" in caplog.text


def test_linked_folders_and_tables_of_any_name_are_read(tmp_path):
    for name in "corpus", "elsewhere":
        (tmp_path / name).mkdir()
    (tmp_path / "corpus/a.txt").write_text("id\ttext\n1\tone\n")
    (tmp_path / "elsewhere/part-00000").write_text('{"text": "two"}\n')
    (tmp_path / "corpus/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "corpus")
    assert documents(tmp_path / "corpus") == ["one", "two"]


def test_a_corpus_leaves_out_the_evaluation_data_the_cache_and_runs(tmp_path, monkeypatch):
    settings = small_run(tmp_path, "mlm", max_steps=1, eval="valid.txt", cache_dir="cache", out=None)
    (tmp_path / "corpus").mkdir()
    monkeypatch.chdir(tmp_path / "corpus")
    Path("train.txt").write_text("\n".join(TEXTS[:20]))
    Path("valid.txt").write_text("\n".join(TEXTS[20:40]))
    alone = train(**settings | {"data": "train.txt"})
    folder = train(**settings | {"data": "."})
    assert (folder["corpus_tokens"], folder["eval_loss"]) == (alone["corpus_tokens"], alone["eval_loss"])
    assert train(**settings | {"data": ".", "out": folder["out"], "resume": True}) == folder


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_long_line_is_tokenized_as_if_whole(tmp_path, tokenizer, suffix):
    text, path = " ".join(TEXTS * 5), tmp_path / f"long{suffix}"
    path.write_text(text if suffix == ".txt" else json.dumps({"text": text}))
    assert len(list(Corpus(path, Reading()).pieces())) > 3
    expected = [*tokenizer.plain_ids([text])[0], tokenizer.brackets()[1]]
    assert tokens_of(path, tokenizer, tmp_path / "cache").tolist() == expected


def test_the_cache_is_reused_until_the_input_or_tokenizer_changes(tmp_path, tokenizer, monkeypatch):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text("apple pear")
    first, times = tokens_of(path, tokenizer, cache).tolist(), os.stat(path)
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "plain_ids")
        patch.delattr(token_cache, "FileLock")  # so the cache may be read-only
        assert tokens_of(path, tokenizer, cache).tolist() == first

    path.write_text("pear apple")  # of the same size and, below, the same age
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert tokens_of(path, tokenizer, cache).tolist() == [first[1], first[0], first[2]]
    assert len(list(cache.glob("*.tokens"))) == 1
    assert len(tokens_of(path, Tokenizer.train(lambda: TEXTS, 50), cache)) > 3


@pytest.mark.parametrize("damage", [lambda b: b[:-6], lambda b: bytes([b[0] ^ 1]) + b[1:], lambda b: b""])
def test_a_damaged_cache_is_made_again(tmp_path, damage):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text("\n".join(TEXTS[:9]))

    def read():
        tokenizer = cached_tokenizer(Corpus(path, Reading()), 100, cache)
        return tokenizer.digest, tokens_of(path, tokenizer, cache).tolist()

    expected = read()
    tokens, tokenizer = (next(cache.glob(pattern)) for pattern in ("*.tokens", "*.tokenizer"))
    for file in tokens, tokenizer:
        file.write_bytes(damage(file.read_bytes()))
    assert read() == expected


def test_an_empty_corpus_is_refused(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("\n \n")
    with pytest.raises(InputError, match="holds no text"):
        tokens_of(tmp_path / "a.txt", tokenizer, tmp_path / "cache")


def test_tokenizing_ten_times_the_text_takes_no_more_memory(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(token_cache, "_CHARACTERS_AT_ONCE", 20_000)
    monkeypatch.setattr(files, "_EXAMINED", 20_000)
    peaks = []
    for copies in 40, 400:
        path = tmp_path / f"{copies}.txt"
        path.write_text((" ".join(TEXTS) + "\n") * copies)
        tracemalloc.start()
        tokens_of(path, tokenizer, tmp_path / "cache")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_training_a_tokenizer_repeats():
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefghÉ  "), 80)) for _ in range(100)]  # full of ties
    trained = [Tokenizer.train(lambda: texts, 300) for _ in range(4)]
    assert len({each.digest for each in trained}) == 1
    assert (trained[0].size, trained[0].special_ids) == (300, [0, 1, 2, 3, 4])


def test_a_trained_tokenizer_covers_a_large_alphabet():
    texts = ["".join(map(chr, range(0x4E00 + i, 0x4E00 + i + 50))) for i in range(0, 3000, 50)]
    trained = Tokenizer.train(lambda: texts, 10**15)
    assert np.mean(np.array(trained.plain_ids(texts)) == trained.special_id("unk")) < 0.001


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_folder_without_tokenizer_json_gives_the_same_tokens(tmp_path, name):
    folder = checkpoint(name, weights=False)
    for file in folder.iterdir():
        if file.name in ("vocab.txt", "vocab.json", "merges.txt", "tokenizer_config.json"):
            (tmp_path / file.name).write_bytes(file.read_bytes())
    examples = [Example(1, "Héllo, Wörld! 東京"), Example(2, "Is it  so?", "It's unbelievable.")]
    expected, found = Tokenizer.load(folder), Tokenizer.load(tmp_path)
    assert found.encode(examples, 64).ids.tolist() == expected.encode(examples, 64).ids.tolist()
    assert (found.mask_id(), found.brackets()) == (expected.mask_id(), expected.brackets())


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("limit", [16, 17])
def test_long_pairs_are_cut_as_the_library_does_without_its_leftovers(name, limit):
    folder = checkpoint(name, weights=False)
    sizes = 2, 16, 17, 18, 19, 60, 61
    pairs = [("information " * a, " government" * b) for a in sizes for b in sizes]
    pairs.append(("a" * 200, "b" * 200))
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.enable_truncation(limit)
    expected, ours = library.encode_batch(pairs), Tokenizer.load(folder)
    found = ours.encode([Example(1, *pair) for pair in pairs], limit)
    assert found.ids.tolist() == [i for each in expected for i in each.ids]
    assert found.types.tolist() == [i for each in expected for i in each.type_ids]
    assert found.cut == sum(bool(each.overflowing) for each in expected)


@pytest.fixture(scope="module")
def stream(tokenizer):
    return np.array([i for ids in tokenizer.plain_ids(TEXTS * 20) for i in (*ids, 3)], np.uint16)


def test_packing_keeps_every_token_and_masks_as_bert_does(tokenizer, stream):
    data = MaskedText(stream, tokenizer, 102, 0.15)
    batch = data.batch(np.arange(len(data)), [0])
    scored = batch.labels != UNSCORED
    sequences = np.split(np.where(scored, batch.labels, batch.ids), np.cumsum(batch.lengths)[:-1])
    assert {(each[0], each[-1]) for each in sequences} == {tokenizer.brackets()}
    assert np.concatenate([each[1:-1] for each in sequences]).tolist() == stream[:-1].tolist()
    assert set(scored[: 102 * (len(data) - 1)].reshape(-1, 102).sum(axis=1)) == {15}
    assert not np.isin(batch.labels, tokenizer.special_ids).any()
    shown = batch.ids[scored]
    assert np.mean(shown == tokenizer.mask_id()) == pytest.approx(0.8, abs=0.015)
    assert np.mean(shown == batch.labels[scored]) == pytest.approx(0.1, abs=0.015)
    assert not np.isin(shown[shown != tokenizer.mask_id()], tokenizer.special_ids).any()


def test_masks_are_fresh_each_epoch_and_depend_on_the_step_alone(tokenizer, stream):
    data = MaskedText(stream[:101], tokenizer, 102, 0.15)
    batches = Batches(data, 4, seed=0)
    first, second = batches.at(0), batches.at(1)
    assert (first.labels != second.labels).any()
    assert Batches(data, 4, seed=0).at(1).ids.tolist() == second.ids.tolist()


def test_an_epoch_has_each_example_once_with_its_own_tokens(tokenizer):
    examples = [Example(i, text, TEXTS[-i]) for i, text in enumerate(TEXTS[:23])]
    batches = Batches(LabelledTexts(tokenizer.encode(examples, 64), np.arange(23), True), 5, seed=0)
    orders = [[], []]
    for step in range(10):
        for part in (batches.at(step).part(i, 4) for i in range(4)):
            orders[step // 5] += part.labels.tolist()
            if len(part.labels):
                expected = tokenizer.encode([examples[i] for i in part.labels], 64)
                for found, wanted in zip(part[:3], expected[:3], strict=True):
                    assert found.tolist() == wanted.tolist()
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(23))
    assert orders[0] != orders[1]
