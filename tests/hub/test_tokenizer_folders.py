"""Each kind of tokenizer folder gives Transformers' tokens, or is refused by name."""

import hashlib
import json
import shutil
import sys

import numpy as np
import pytest
import tokenizers
from support.packages import needs
from support.tiny_bert import checkpoint
from support.tiny_tokenizers import AWKWARD, tokenizer_folder

from rawkernels.model._core.messages import InputError
from rawkernels.model._data.columns import Example
from rawkernels.model._hub.tokenizer import Tokenizer, save_tokenizer

transformers = needs("transformers")
needs_version_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="We follow version 5, which differs"
)

INPUTS = [(text,) for text in AWKWARD] + list(zip(AWKWARD[2:], AWKWARD[:1:-1], strict=True))
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
CUT_LEFT = {"truncation": {"direction": "Left", "max_length": 9, "strategy": "OnlyFirst", "stride": 2}}
PADDED = {
    "padding": {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    | {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
}
ADDED = {"added_tokens.json": {"<ent>": 901, "covid19": 900}}
DECODER = {
    "901": {"content": "<ent>", "special": True, "normalized": False, "rstrip": True},
    "900": {"content": "covid19", "special": False, "normalized": True, "single_word": True},
}
MASK = {"content": "<mask>", "lstrip": True, "normalized": True, "rstrip": False, "single_word": False}
_A, _B, _END = (
    {"Sequence": {"id": "A", "type_id": 0}},
    {"Sequence": {"id": "B", "type_id": 0}},
    {"SpecialToken": {"id": "<pad>", "type_id": 0}},
)
APPENDING = {"type": "TemplateProcessing", "single": [_A, _END], "pair": [_A, _B, _END]}
APPENDING |= {"special_tokens": {"<pad>": {"id": "<pad>", "ids": [1], "tokens": ["<pad>"]}}}
SPLIT_FIRST = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": r" ?\S+"}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ],
}


def folder(kind, model_type, settings=None, **more):
    return {"kind": kind, "model_type": model_type, "settings": settings, **more}


def bert(settings=None, **more):
    return folder("WordPiece", "bert", settings, **more)


def roberta(settings=None, **more):
    return folder("BPE", "roberta", settings, **more)


FOLDERS = {
    "cased file, silent settings": bert(),
    "cased": bert({"do_lower_case": False, "tokenizer_class": "BertTokenizerFast"}),
    "accents and CJK": bert({"strip_accents": False, "tokenize_chinese_chars": False}),
    "no post-processor": bert(stored={"post_processor": None}),
    "other stages": bert(stored={"normalizer": None, "pre_tokenizer": {"type": "Whitespace"}}),
    "no types": bert({"model_input_names": ["input_ids", "attention_mask"]}),
    "left in settings": bert({"truncation_side": "left"}),
    "left in the file": bert(stored=CUT_LEFT | PADDED),
    "split specials": bert({"split_special_tokens": True}),
    "other specials": bert({"cls_token": "<ent>", "sep_token": "[MASK]", "entity_token": "<e2>"}),
    "no mask": bert({"mask_token": None}, bare=True),
    "vocab.txt": bert(bare=True),
    "added_tokens.json": bert(files=ADDED, bare=True),
    "added beside tokenizer.json": bert(files=ADDED),
    "added and special": bert({"additional_special_tokens": ["<e2>", "<ent>"]}, files=ADDED, bare=True),
    "named extras": bert({"extra_special_tokens": {"entity_token": "<ent>"}}, bare=True),
    "listed extras": bert({"extra_special_tokens": ["<ent>"], "additional_special_tokens": ["<e2>"]}),
    "map": bert(
        {"sep_token": "[CLS]"},
        files={"special_tokens_map.json": {"additional_special_tokens": ["<ent>"], "sep_token": "<e2>"}},
        bare=True,
    ),
    "decoder": bert({"added_tokens_decoder": DECODER}, files={"added_tokens.json": {"<e2>": 902}}),
    "class in config.json": bert(files={"config.json": {"model_type": "bert", **PLAIN}}),
    "plain": bert(PLAIN | {"do_lower_case": True, "additional_special_tokens": ["<ent>"]}),
    "plain with types": bert(PLAIN | {"model_input_names": ["input_ids", "token_type_ids"]}, stored=PADDED),
    "plain decoder": bert(PLAIN | {"added_tokens_decoder": DECODER, "mask_token": "covid19"}),
    "distilbert": folder("WordPiece", "distilbert", bare=True),
    "DistilBertTokenizer": bert({"tokenizer_class": "DistilBertTokenizer"}),
    "electra": folder("WordPiece", "electra"),
    "ElectraTokenizer": folder("WordPiece", "electra", {"tokenizer_class": "ElectraTokenizer"}),
    "ElectraTokenizerFast": bert({"tokenizer_class": "ElectraTokenizerFast"}, bare=True),
    "mpnet": folder("WordPiece", "mpnet", bare=True),
    "BertTokenizer for roberta": folder("WordPiece", "roberta", {"tokenizer_class": "BertTokenizer"}),
    "roberta": roberta(stored={"post_processor": None, "normalizer": {"type": "Lowercase"}}),
    "prefix space": roberta({"add_prefix_space": True}),
    "vocab.json": roberta(files=ADDED, bare=True),
    "mask in the map": roberta(files={"special_tokens_map.json": {"mask_token": MASK}}, bare=True),
    "mask in settings": roberta({"mask_token": MASK | {"__type": "AddedToken"}}, bare=True),
    "modernbert": folder("BPE", "modernbert", {"tokenizer_class": "BertTokenizer", "add_prefix_space": True}),
    "xlm-roberta": folder("Unigram", "xlm-roberta"),
    "no prefix": folder("Unigram", "xlm-roberta", {"add_prefix_space": False}),
    "camembert": folder("Unigram", "camembert"),
    "CamembertTokenizer": folder(
        "Unigram",
        "camembert",
        {"tokenizer_class": "CamembertTokenizer", "additional_special_tokens": ["<ent>"]},
        stored={"added_tokens": []},
    ),
    "deberta": folder("Unigram", "deberta-v2", {"unk_token": "<unk>", "do_lower_case": True}),
    "spm.model": folder("SentencePiece", "deberta-v2", {"do_lower_case": False, "vocab_type": "spm"}),
    "spm.model with options": folder(
        "SentencePiece",
        "deberta-v2",
        {"split_by_punct": True, "add_prefix_space": False, "do_lower_case": True},
        files=ADDED,
    ),
    "qwen3": folder("BPE", "qwen3", bare=True),
    "qwen3 that appends a token": folder(
        "BPE",
        "qwen3",
        {
            "tokenizer_class": "Qwen2Tokenizer",
            "unk_token": None,
            "pad_token": "<pad>",
            "add_eos_token": False,
        },
        stored={"post_processor": APPENDING},
    ),
    "split before the bytes": folder("BPE", "eurobert", stored={"pre_tokenizer": SPLIT_FIRST}),
    "plain Unigram": folder("Unigram", "bert", PLAIN),
}


def our_tokens(tokenizer, limit):
    def tokens(texts):
        try:
            encoded = tokenizer.encode([Example(1, *texts)], limit)
        except InputError as error:  # no model can read nothing
            assert "gives no token" in str(error)
            return [], []
        return encoded.ids.tolist(), encoded.types.tolist()

    return list(map(tokens, INPUTS))


def their_tokens(tokenizer, limit):
    each = [tokenizer(*texts, truncation=True, max_length=limit) for texts in INPUTS]
    return [(one["input_ids"], one.get("token_type_ids", [0] * len(one["input_ids"]))) for one in each]


def assert_transformers_tokens(path):
    ours, theirs = Tokenizer.load(path), transformers.AutoTokenizer.from_pretrained(path)
    for limit in 12, 200:
        assert our_tokens(ours, limit) == their_tokens(theirs, limit)
    return ours


@needs_version_5
@pytest.mark.parametrize("name", FOLDERS)
def test_tokens_are_transformers_before_and_after_saving(tmp_path, name):
    ours = assert_transformers_tokens(tokenizer_folder(tmp_path / "first", **FOLDERS[name]))
    (saved := tmp_path / "saved").mkdir()
    shutil.copy(tmp_path / "first/config.json", saved)
    save_tokenizer(saved, ours.files(12))
    expected = our_tokens(ours, 12)
    again = assert_transformers_tokens(saved)
    assert again.max_length(512) == 12 and our_tokens(again, 12) == expected
    if name != "split specials":  # which that file cannot say
        alone = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json"))
        assert [alone.encode(*texts).ids for texts in INPUTS] == [ids for ids, _ in expected]


@needs_version_5
@pytest.mark.parametrize("name", ["roberta", "modernbert", "qwen3", "split before the bytes"])
def test_with_a_prefix_space_a_lone_word_has_its_tokens_in_a_sentence(tmp_path, name):
    words = ["the", "quick", "brown", "fox"]
    ours = Tokenizer.load(tokenizer_folder(tmp_path, **FOLDERS[name]))
    (expected,) = ours.plain_ids([" " + " ".join(words)])
    ours.add_prefix_space()
    save_tokenizer(tmp_path, ours.files(100))
    assert np.concatenate(ours.plain_ids(words)).tolist() == expected
    assert np.concatenate(Tokenizer.load(tmp_path).plain_ids(words)).tolist() == expected
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs(" ".join(words), add_special_tokens=False)["input_ids"] == expected


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"])
def test_published_tokenizers(name):
    assert_transformers_tokens(checkpoint(name, weights=False))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (bert({"tokenizer_class": "BertJapaneseTokenizer"}, bare=True), "tokenizer_class: got 'BertJapanese"),
        (bert(files={"config.json": {"tokenizer_class": "PhobertTokenizer"}}), "tokenizer_class: got 'Phob"),
        (bert({"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}), "auto_map: got"),
        (bert({"fast_tokenizer_files": ["tokenizer.4.0.json"]}), "fast_tokenizer_files: got"),
        (bert({"do_lower_case": "false"}), "do_lower_case: got 'false'"),
        (bert({"cls_token": None}), "cls_token: got None"),
        (folder("BPE", "bert"), "a BPE vocabulary, which the tokenizer_class BertTokenizer"),
        (folder("BPE", "qwen3", {"add_eos_token": True}, bare=True), "add_eos_token: got True"),
        (folder("BPE", "deberta-v2", bare=True), "expected tokenizer.json or spm.model"),
        (folder("SentencePiece", "deberta-v2", files={"spm.model": "damaged"}), "cannot load the tokenizer"),
        (folder("BPE", "gpt2"), "tokenizer_class: got None, expected for a gpt2 model"),
    ],
)
def test_what_is_not_reproduced_is_refused_by_name(tmp_path, made, message):
    with pytest.raises(InputError, match=message):
        Tokenizer.load(tokenizer_folder(tmp_path, **made))


def test_spm_model_names_its_extra(tmp_path, monkeypatch):
    tokenizer_folder(tmp_path, "SentencePiece", "deberta-v2")
    assert Tokenizer.load(tmp_path).identity()["sha256"] is None  # the first release could not read it
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    with pytest.raises(InputError, match=r"\.\[sentencepiece\]"):
        Tokenizer.load(tmp_path)


def test_lower_casing_against_the_file_is_reported(tmp_path, caplog):
    Tokenizer.load(tokenizer_folder(tmp_path / "said", **bert({"do_lower_case": True})))
    assert not caplog.text
    Tokenizer.load(tokenizer_folder(tmp_path / "unsaid", **bert()))
    assert '"do_lower_case": false' in caplog.text


def test_a_record_knows_a_tokenizer_by_its_files_however_they_are_read(tmp_path):
    tokenizer_folder(tmp_path, **bert(stored={"post_processor": None}))
    before = Tokenizer.load(tmp_path)
    assert (
        before.identity()["sha256"]
        == hashlib.sha256((tmp_path / "tokenizer.json").read_bytes()).hexdigest()[:32]
    )
    (tmp_path / "added_tokens.json").write_text(json.dumps({"covid19": 900}))
    after = Tokenizer.load(tmp_path)
    assert after.identity()["sha256"] == before.identity()["sha256"]
    assert after.identity()["files"] != before.identity()["files"] and after.digest != before.digest


@pytest.mark.parametrize(
    ("files", "digest"),
    [
        ({"vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n"}, "f0629413ba2eb7a769b3fa6d7f77f3c4"),
        (
            {"vocab.json": '{"a": 0, "b": 1, "ab": 2}', "merges.txt": "a b\n"},
            "f9f05cedeac8f3d4edf9f615d3a7dbc1",
        ),
    ],
)
def test_a_bare_vocabulary_has_the_digest_that_the_first_release_recorded(tmp_path, files, digest):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert Tokenizer.load(tmp_path, first_rules=True).identity() == {"sha256": digest}
    assert Tokenizer.load(tmp_path).identity()["sha256"] == digest
