"""Tagging against seqeval and Transformers."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_close
from support.packages import needs
from support.task_runs import tagged_sentences, task_run
from support.tiny_bert import tiny_config
from support.tiny_tokenizers import tokenizer_folder
from support.training_runs import losses

from rawkernels.model import Bert, train
from rawkernels.model._data.columns import Example, Reading
from rawkernels.model._data.tagged import _joined
from rawkernels.model._hub.tokenizer import Tokenizer
from rawkernels.model._tasks._entities import Scheme
from rawkernels.model._tasks._task import Evaluation, Tokens
from rawkernels.model._tasks._windows import windows
from rawkernels.model._tasks.tag import Tag

KINDS = {"WordPiece": "bert", "BPE": "roberta", "Unigram": "xlm-roberta"}
STILL = {"config": None, "lr": 1e-30, "max_steps": 1, "weight_decay": 0.0, "dropout": 0.0}


def loaded(folder, kind="WordPiece"):
    return Tokenizer.load(tokenizer_folder(folder, kind, KINDS[kind]))


def tagger(folder, labels, max_length=12):
    return Tag(Tokens(loaded(folder), max_length, tiny_config()), labels)


def write_conll(path, sentences):
    blocks = ("".join(f"{w}\t{t}\n" for w, t in zip(*sentence, strict=True)) for sentence in sentences)
    path.write_text("\n".join(blocks), encoding="utf-8")
    return path


@pytest.mark.parametrize("marks", ["BI", "BIES", "I"])
def test_scores_are_seqevals_even_for_tags_in_no_valid_order(tmp_path, marks):
    peer = needs("seqeval.metrics")
    labels = ["O", *(f"{mark}-{kind}" for kind in ("PER", "creative-work", "LOC") for mark in marks)]
    random = np.random.default_rng(0)
    due = [random.choice(labels, size).tolist() for size in random.integers(1, 30, 60)]
    given = [[tag if random.random() < 0.7 else str(random.choice(labels)) for tag in tags] for tags in due]
    examples = [_joined(1, ["quickest"] * len(tags), tags) for tags in due]
    logits = np.eye(len(labels))[[labels.index(tag) for tags in given for tag in tags]]

    task = tagger(tmp_path, labels)
    evaluation = Evaluation(task.dataset(examples), examples)
    assert len(evaluation.data) > 2 * len(examples)  # windows
    report = task.judge(SimpleNamespace(outputs=lambda data: logits), evaluation)
    assert [report.metrics[name] for name in Tag.metrics] == pytest.approx(
        [f(due, given) for f in (peer.f1_score, peer.precision_score, peer.recall_score, peer.accuracy_score)]
    )
    expected = peer.classification_report(due, given, output_dict=True)
    assert set(report.labels) == {"PER", "creative-work", "LOC"}
    for kind, row in report.labels.items():
        assert list(row.values()) == pytest.approx(list(expected[kind].values()))
    pairs = [pair for tags in zip(due, given, strict=True) for pair in zip(*tags, strict=True)]
    assert {(c["label"], c["predicted"]): c["count"] for c in report.confusions} == {
        pair: pairs.count(pair) for pair in pairs if pair[0] != pair[1]
    }


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("PER PER O PER LOC", [("PER", 0, 1), ("PER", 3, 3), ("LOC", 4, 4)]),
        ("B I B O I", [("entity", 0, 1), ("entity", 2, 2), ("entity", 4, 4)]),
        ("E-MAIL E-MAIL PLAN_B TYPE_I", [("E-MAIL", 0, 1), ("PLAN_B", 2, 2), ("TYPE_I", 3, 3)]),
        ("B_X I_X B_X", [("X", 0, 1), ("X", 2, 2)]),
        ("X-B X-I X-B", [("X", 0, 1), ("X", 2, 2)]),
        ("B-X M-X E-X S-X", [("X", 0, 2), ("X", 3, 3)]),
        ("U-X B-X I-X L-X U-X", [("X", 0, 0), ("X", 1, 3), ("X", 4, 4)]),
    ],
)
def test_entities_of_other_schemes(tags, expected):
    labels = sorted(set(tags.split()))
    assert Scheme(labels).entities(enumerate(map(labels.index, tags.split()))) == expected


@pytest.mark.parametrize("max_length", [3, 4, 7, 18, 500])
def test_each_word_has_one_place_with_context_on_both_sides(tmp_path, max_length):
    tokenizer = loaded(tmp_path)
    texts = [words for words, _ in tagged_sentences(20)] + [["z" * 90, "fox"]]
    encoded, places = windows(texts, tokenizer, max_length)
    words = [word for text in texts for word in text]
    assert encoded.ids[places].tolist() == [ids[0] for ids in tokenizer.plain_ids(words)]
    assert (np.diff(places) > 0).all() and encoded.lengths.max() <= max_length

    text = ["a"] * 100
    encoded, places = windows([text], tokenizer, max_length)
    margin = (max_length - 2) // 8
    for word, place in enumerate(places):
        near = encoded.ids[place - min(margin, word) : place + min(margin, 99 - word) + 1]
        assert (near == encoded.ids[1]).all()


def test_offsets_count_pythons_characters(tmp_path):
    task = tagger(tmp_path, ["O", "B-X", "I-X"], max_length=6)
    texts = ["👍🏽 cafe\u0301 \u200b fox, 東京 へ", "", "\u200b", "𝒜 " * 9 + "dog"]
    tags = [0, 1, 2, 0, 1, 2, 0] + [0] * 9 + [2]  # of the words that have a token
    examples = [Example(1, text) for text in texts]
    encoded = task.encode(examples)
    outputs = np.zeros((len(encoded.ids), 3))
    outputs[encoded.places[encoded.places >= 0], tags] = np.log(6)
    answers = [answer["entities"] for answer in task.answers(examples, encoded, outputs, None)]
    assert [[(e["start"], e["end"], e["text"]) for e in each] for each in answers] == [
        [(3, 14, "cafe\u0301 \u200b fox"), (16, 18, "東京")],
        [],
        [],
        [(18, 21, "dog")],
    ]
    assert [e["probability"] for each in answers for e in each] == pytest.approx([0.75] * 3)
    with pytest.raises(ValueError, match="line 7 has a pair"):
        task.encode([Example(7, "a", "b")])


@pytest.mark.parametrize("kind", KINDS)
def test_transformers_opens_the_folder_and_gives_our_loss_and_entities(tmp_path, kind):
    start = tokenizer_folder(tmp_path / "start", kind, KINDS[kind])
    Bert(tiny_config(KINDS[kind], vocab_size=400), None, backend="numpy").save_pretrained(start)
    sentences = [*tagged_sentences(11), (["it's", "\u200b", "東京", "<3"], ["O", "O", "B-NA", "O"])]
    data = write_conll(tmp_path / "data.conll", sentences)
    common = {"data": data, "held_out": 0, "batch_size": 12, "max_length": 128}
    first = tmp_path / "first"
    train(**task_run(tmp_path, "tag", config=None, model=start, out=first, lr=1e-5, max_steps=2, **common))
    shutil.rmtree(start)
    train(**task_run(tmp_path, "tag", **STILL, model=first, class_weights="O=0.25", accumulate=2, **common))

    tokenizer = transformers.AutoTokenizer.from_pretrained(first)
    model = transformers.AutoModelForTokenClassification.from_pretrained(first)
    inputs = tokenizer([w for w, _ in sentences], is_split_into_words=True, padding=True, return_tensors="pt")
    targets = torch.full_like(inputs["input_ids"], -100)
    for row, (_, tags) in enumerate(sentences):
        words = inputs.word_ids(row)
        for word in set(words) - {None}:
            targets[row, words.index(word)] = model.config.label2id[tags[word]]
    with torch.no_grad():
        logits = model(**inputs).logits
    weights = torch.tensor([0.25 if name == "O" else 1 for name in model.config.id2label.values()])
    expected = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, weights)
    assert losses(tmp_path / "out")[0][1] == pytest.approx(expected.item(), 1e-5)

    bert = Bert.from_pretrained(first, head="tag", backend="numpy").eval()
    task = Tag(Tokens(Tokenizer.load(first), 128, bert.config), bert.label_names)
    texts = [" ".join(words) for words, _ in sentences[:11]]
    examples = [Example(1, text) for text in texts]
    encoded = task.encode(examples)
    outputs = bert.logits(encoded.ids, lengths=encoded.lengths)
    assert_close("logits", outputs, logits[:11][inputs["attention_mask"][:11] == 1].numpy(), 1e-4)
    assert encoded.ids.tolist() == [token for ids in tokenizer(texts)["input_ids"] for token in ids]
    if kind == "WordPiece":  # with the others, the peer guesses where words end
        peer = transformers.pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy="first")
        ours = [e for answer in task.answers(examples, encoded, outputs, None) for e in answer["entities"]]
        theirs = [entity for entities in peer(texts) for entity in entities]
        assert ours and [(e["label"], e["start"], e["end"], e["probability"]) for e in ours] == [
            (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], 1e-4)) for e in theirs
        ]


def test_a_tokenizer_that_adds_no_space_gets_the_tokens_of_the_running_text(tmp_path):
    task = Tag(Tokens(loaded(tmp_path, "BPE"), 64, tiny_config()), ["O", "B-X"])
    text = "the quick fox, a (lazy) dog"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert task.encode([Example(1, text)]).ids.tolist() == expected(text)["input_ids"]
    tagged = _joined(1, text.split(), ["O"] * 6)
    assert task.dataset([tagged]).ids.tolist() == expected(text)["input_ids"]


def test_a_long_text_is_learnt_and_judged_to_its_end(tmp_path):
    words, tags = (
        [item for part in parts for item in part] for parts in zip(*tagged_sentences(15), strict=True)
    )
    data = write_conll(tmp_path / "long.conll", [([*words, "last"], [*tags, "B-END"])] * 2)
    settings = task_run(tmp_path, "tag", data=data, eval=data, max_steps=80, lr=3e-3, dropout=0.0)
    train(**settings)
    report = json.loads((settings["out"] / "report.json").read_text())["labels"]
    assert {kind: row["count"] for kind, row in report.items()} == {
        kind: 2 * [*tags, "B-END"].count(f"B-{kind}") for kind in ("007", "NA", "fruit", "END")
    }
    assert report["END"]["f1"] == 1


def test_a_model_is_judged_on_a_tag_that_it_lacks_if_it_has_the_kind(tmp_path):
    task = tagger(tmp_path, ["O", "B-X"])
    path = write_conll(tmp_path / "a.conll", [(["a", "a", "a", "a"], ["B-X", "I-X", "O", "B-X"])])
    logits = np.log([[0.25, 0.75], [0.9, 0.1], [0.75, 0.25], [0.25, 0.75]])
    report = task.judge(SimpleNamespace(outputs=lambda data: logits), task.evaluation(path, Reading()))
    assert [report.metrics[name] for name in ("loss", "entity_f1", "accuracy")] == pytest.approx(
        [-np.log(0.75), 0.5, 0.75]
    )
    assert report.confusions == [{"label": "I-X", "predicted": "O", "count": 1}]
    with pytest.raises(ValueError, match="line 1: the label 'I-Y' is not among the model's"):
        task.evaluation(write_conll(path, [(["a"], ["I-Y"])]), Reading())


def test_keep_labels_adds_a_kind_to_a_trained_head(tmp_path):
    first = tmp_path / "first"
    train(**task_run(tmp_path, "tag", out=first, max_steps=1))
    data = write_conll(tmp_path / "new.conll", [(["the", "salt"], ["O", "B-NEW"])] * 2)
    train(**task_run(tmp_path, "tag", **STILL, model=first, data=data, held_out=0, keep_labels=True))
    before, after = (
        Bert.from_pretrained(folder, head="tag", backend="numpy") for folder in (first, tmp_path / "out")
    )
    assert after.label_names == (*before.label_names, "B-NEW")
    assert (after.state_dict()["head.out_w"][:-1] == before.state_dict()["head.out_w"]).all()
