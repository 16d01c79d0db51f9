"""Long texts get the tokens of the whole text, cut, though only their kept end is tokenized."""

import random

import pytest
import tokenizers
from support.tiny_tokenizers import AWKWARD, tiny_pipeline
from tokenizers import pre_tokenizers

from rawkernels.model._core.messages import InputError
from rawkernels.model._data.columns import Example
from rawkernels.model._hub import truncation
from rawkernels.model._hub.tokenizer import Tokenizer
from rawkernels.model._hub.tokenizer_files import Loaded

KINDS = "WordPiece", "BPE", "Unigram", "grouped digits"
RUNS = " ", "\n", " \n", "a", "ab", "7", "1234", "\u200b", "\u0301", "東", "!", "'s", "<mask>", "the "


def pipeline_of(kind):
    pipeline = tiny_pipeline("BPE" if kind == "grouped digits" else kind)
    if kind == "grouped digits":
        words = tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
        stages = [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        pipeline.pre_tokenizer = pre_tokenizers.Sequence(stages)
        pipeline.add_tokens([" " * 7])
    pipeline.add_tokens(["lazy dog, 東京!"])
    return pipeline


def ours(kind, side):
    return Tokenizer(Loaded(pipeline_of(kind), {}, cut_side=side), {})


def long_text(draw):
    """Runs of about a window's width, which put each kind of word at its edge."""
    pieces = [*AWKWARD, *RUNS, "lazy dog, 東京!"]
    return "".join(
        draw.choice(RUNS) * draw.randrange(700, 1000) if draw.random() < 0.3 else draw.choice(pieces)
        for _ in range(draw.randrange(1, 7))
    )


def cut_whole(pipeline, texts, limit, side):
    """The library's own cutting of whole texts, less the leftovers that make it slow for long pairs."""
    parts = [pipeline.encode(text, add_special_tokens=False) for text in texts]
    sizes = [len(part) for part in parts]
    for part, size in zip(parts, sizes, strict=True):
        for more in 2, 1:
            part.truncate(limit + more + (size > min(sizes)), direction=side)
    pipeline.enable_truncation(limit, direction=side)
    whole = pipeline.post_process(*parts)
    pipeline.no_truncation()
    return whole


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_are_those_of_the_whole_text(kind, side, rounds=40):
    draw, tokenizer, library = random.Random(kind + side), ours(kind, side), pipeline_of(kind)
    for limit in 8, 15:
        inputs = [[long_text(draw) for _ in range(draw.choice([1, 2]))] for _ in range(rounds)]
        expected = [cut_whole(library, texts, limit, side) for texts in inputs]
        found = tokenizer.encode([Example(1, *texts) for texts in inputs], limit)
        assert found.ids.tolist() == [i for each in expected for i in each.ids]
        assert found.types.tolist() == [i for each in expected for i in each.type_ids]
        assert found.cut == sum(bool(each.overflowing) for each in expected)


class Counting:
    """A pipeline that counts the characters that it is given."""

    def __init__(self, pipeline):
        self.pipeline, self.characters = pipeline, 0

    def __getattr__(self, name):
        method = getattr(self.pipeline, name)

        def counted(texts, **options):
            self.characters += sum(len("".join(each)) for each in texts)
            return method(texts, **options)

        return counted if name.startswith("encode") else method


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_work_follows_what_is_kept(kind, side):
    pipeline, text = Counting(pipeline_of(kind)), "the quick brown fox " * 500_000
    examples = [Example(1, text), Example(2, "a dog", text), Example(3, text, "a dog " * 100)]
    found = Tokenizer(Loaded(pipeline, {}, cut_side=side), {}).encode(examples, 64)
    assert found.lengths.tolist() == [64] * 3 and found.cut == 3
    assert pipeline.characters < 20_000


@pytest.mark.parametrize("side", ["right", "left"])
def test_past_the_limit_a_text_is_refused_by_its_line(monkeypatch, side):
    monkeypatch.setattr(truncation, "WIDEST", 5000)
    tokenizer = ours("WordPiece", side)
    assert tokenizer.encode([Example(1, "a" * 5000)], 16).lengths.tolist() == [3]
    for text in "a" * 5001, " " * 5001:
        with pytest.raises(InputError, match="line 7 has too few separate words in 5,000 characters"):
            tokenizer.encode([Example(7, text)], 16)
    with pytest.raises(InputError, match="both texts on line 7 pass 5,000 characters"):
        tokenizer.encode([Example(7, "a " * 3000, "a " * 3000)], 16)
