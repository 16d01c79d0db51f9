"""A word at a time, BERT's tokenizer gives what the library gives for whole texts."""

import random
import string
from unittest import mock

import numpy as np
import pytest
from support.tiny_tokenizers import AWKWARD, tiny_pipeline
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from rawkernels.model._data.columns import Example
from rawkernels.model._hub import words
from rawkernels.model._hub.tokenizer import Tokenizer as OurTokenizer
from rawkernels.model._hub.truncation import Truncation
from rawkernels.model._hub.words import Words

PIECES = [*AWKWARD, " ", " ", "\u0301", "\u0323", "Σ", "\u3000", "\x1f", "\x85", "the", "fox " * 200, "##s"]
ADDED = AddedToken("covid19", single_word=True), AddedToken("<ent>", lstrip=True, rstrip=True)
BRACKETS = {
    "bert": processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "mpnet": processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
    "none": None,
}


def _words(pipeline):
    return Words.of(pipeline, pipeline.get_vocab())


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("brackets", BRACKETS)
def test_the_tokens_are_the_librarys(brackets, side, monkeypatch):
    monkeypatch.setattr(words, "_MOST_KEPT", 20_000)
    monkeypatch.setattr(words, "_CHARACTERS_AT_ONCE", 3000)
    monkeypatch.setattr(words, "_WORDS_FOR_A_CORE", 7)
    draw, pipeline = random.Random(brackets + side), tiny_pipeline("WordPiece")
    pipeline.normalizer = normalizers.BertNormalizer(lowercase=side == "left")
    pipeline.post_processor = BRACKETS[brackets]
    pipeline.add_tokens(list(ADDED))
    ours = _words(pipeline)

    def text():
        return "".join(draw.choices(PIECES, k=draw.randrange(5)))

    for limit in 8, 31, 200:
        for widths in [1], [2], [1, 2]:
            examples = [Example(1, *(text() for _ in range(draw.choice(widths)))) for _ in range(40)]
            library = Truncation(pipeline, limit, side, 8)
            found, expected = ours.encode(examples, library), library.encode(examples)
            for got, wanted in zip(found[:3], expected[:3], strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
            assert found.cut == expected.cut and type(found.cut) is int


def _spelling(vocabulary, longest=100, **rules):
    """A pipeline that has these words whole, and spells out any other."""
    letters = [*string.ascii_letters, *string.digits]
    tokens = dict.fromkeys(["[UNK]", *vocabulary, *letters, *(f"##{each}" for each in letters), *"_-<>.'#;"])
    numbers = {token: number for number, token in enumerate(tokens)}
    pipeline = Tokenizer(models.WordPiece(numbers, unk_token="[UNK]", max_input_chars_per_word=longest))
    pipeline.normalizer = normalizers.BertNormalizer(**rules)
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return pipeline


@pytest.mark.parametrize("seed", range(24))
def test_whole_words_are_found_only_where_the_library_finds_them(seed):
    draw = random.Random(seed)
    vocabulary = ["cat", "Cat", "cats", "a-b", "a\0", "é", "xcatx"]
    vocabulary += [("long" * 5)[:size] for size in (7, 8, 9, 15, 16, 17)]
    pipeline = _spelling(
        vocabulary, draw.choice([8, 100]), lowercase=draw.random() < 0.5, clean_text=draw.random() < 0.7
    )
    added = draw.sample(["cat", "CAT", "ät", "a-b", "<x>", "s.", "a\u037eb", "'", "ongl"], seed % 4)
    flags = "single_word", "lstrip", "rstrip", "normalized", "special"
    pipeline.add_tokens([AddedToken(each, **{flag: draw.random() < 0.5 for flag in flags}) for each in added])
    parts = [*vocabulary, *added * 3, "a;b", "CATS", "\u0301", *"   \t\n_-."] * 4 + [*map(chr, range(161))]
    examples = [Example(1, "".join(draw.choices(parts, k=draw.randrange(7)))) for _ in range(1000)]
    library = Truncation(pipeline, 200, "right", 8)
    found, expected = _words(pipeline).encode(examples, library), library.encode(examples)
    np.testing.assert_array_equal(found.lengths, expected.lengths)
    np.testing.assert_array_equal(found.ids, expected.ids)


def test_only_words_that_the_vocabulary_lacks_reach_the_library():
    pipeline = _spelling(["where", "is", "my", "internationally"])
    ours = _words(pipeline)
    ours.encode([Example(1, "Where is\tMY card, internationally.")] * 2, Truncation(pipeline, 50, "right", 8))
    assert list(ours._numbers) == [b"card", b","]


def test_the_words_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(words, "_MOST_KEPT", 2000)
    pipeline = tiny_pipeline("WordPiece")
    ours = _words(pipeline)
    for number in range(100):
        ours.encode([Example(1, f"the zz{number}")] * 2, Truncation(pipeline, 8, "right", 8))
        assert 0 < len(ours._numbers) < 16


def test_words_count_by_their_bytes_and_tokens(monkeypatch):
    monkeypatch.setattr(words, "_MOST_KEPT", 5000)
    pipeline = tiny_pipeline("WordPiece")
    ours = _words(pipeline)
    for number in range(20):  # a text without spaces is one word, of 7 bytes for each character
        ours.encode([Example(1, chr(0x4E00 + number) * 300)] * 2, Truncation(pipeline, 8, "right", 8))
        assert sum(map(len, ours._numbers)) + ours._tokens.nbytes <= 5000 + 7 * 300


@pytest.mark.parametrize("space", ["\v", "\f", "\x85"])
def test_a_token_of_white_space_takes_the_spaces_around_it(space):
    pipeline = tiny_pipeline("WordPiece")
    pipeline.add_tokens([AddedToken(space, lstrip=True, rstrip=True, normalized=False)])
    text = f"{space} {space}"
    found = OurTokenizer.trained(pipeline.to_str().encode()).encode([Example(1, text)] * 2, 16)
    assert found.ids.tolist() == pipeline.encode(text).ids * 2


@pytest.mark.parametrize("token", ["lazy dog", "a東b", "x\ty", "\u200b"])
def test_an_added_token_that_may_span_words_is_left_to_the_library(token):
    pipeline = tiny_pipeline("WordPiece")
    pipeline.add_tokens([token])
    assert _words(pipeline) is None


def test_so_are_other_kinds_of_tokenizer():
    assert _words(tiny_pipeline("BPE")) is None and _words(tiny_pipeline("Unigram")) is None


def test_a_call_that_fails_spoils_no_later_one(monkeypatch):
    pipeline = tiny_pipeline("WordPiece")
    ours, library = _words(pipeline), Truncation(pipeline, 8, "right", 8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ours, "_learn", mock.Mock(side_effect=KeyboardInterrupt))
        ours.encode([Example(1, "the foxes")] * 2, library)
    examples = [Example(1, "dogs the foxes")] * 2
    np.testing.assert_array_equal(ours.encode(examples, library).ids, library.encode(examples).ids)
