"""Tokenizer folders with small vocabularies of each kind, and texts that tell tokenizers apart."""

import functools
import io
import json

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from support.packages import needs

AWKWARD = [
    "",
    " ",
    "Where is my Card?",
    " indented\n",
    "two  spaces\tand a tab\r\n\n  ",
    "Naïve CAFÉ, cafe\u0301 and İstanbul; straße ΟΔΟΣ",
    "東京へ行く 한국어 👍🏽 \u200b\u00a0ﬁ ①\x00\ufffd",
    "a [SEP] b [sep] c[MASK]d [CLS][PAD] [UNK]",
    "a </s> b <mask> c  <mask>d<s><pad> <unk> <s>NOTUSED",
    "covid19 COVID19 xcovid19x <ent> <ENT>a <e2>",
    "it's 1234567 o'clock... don't!!!",
    "a" * 120,
]
_CORPUS = [*AWKWARD[2:7], AWKWARD[10], "the quick brown fox jumps over a lazy dog"] * 3
_BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


@functools.cache
def _trained(kind):
    if kind == "WordPiece":
        pipeline = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        pipeline.normalizer = normalizers.BertNormalizer(lowercase=False)
        pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        pipeline.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        trainer = trainers.WordPieceTrainer(vocab_size=220, special_tokens=_BERT, show_progress=False)
    elif kind == "BPE":
        pipeline = tokenizers.Tokenizer(models.BPE())
        pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pipeline.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        specials = [*_ROBERTA[:4], tokenizers.AddedToken("<mask>", lstrip=True, special=True)]
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=380, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
    else:
        pipeline = tokenizers.Tokenizer(models.Unigram())
        pipeline.normalizer = normalizers.NFKC()
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace()
        pipeline.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
        trainer = trainers.UnigramTrainer(
            vocab_size=150, special_tokens=_ROBERTA, unk_token="<unk>", show_progress=False
        )
    pipeline.train_from_iterator(_CORPUS, trainer)
    return pipeline.to_str()


@functools.cache
def _sentencepiece():
    """With the special tokens where DeBERTa-v3 has them."""
    file, places = io.BytesIO(), {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    needs("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS),
        model_writer=file,
        vocab_size=100,
        hard_vocab_limit=False,
        control_symbols=["<e2>"],
        user_defined_symbols=["covid19"],
        minloglevel=2,
        **{f"{role}_id": index for index, role in enumerate(places)},
        **{f"{role}_piece": piece for role, piece in places.items()},
    )
    return file.getvalue()


def tiny_pipeline(kind):
    """A cased "WordPiece", a byte-level "BPE", or a "Unigram"."""
    return tokenizers.Tokenizer.from_str(_trained(kind))


def tokenizer_folder(folder, kind, model_type, settings=None, *, stored=None, files=None, bare=False):
    """`stored` changes tokenizer.json. A `bare` folder has the vocabulary's own files in its place."""
    folder.mkdir(parents=True, exist_ok=True)
    contents = {"config.json": {"model_type": model_type}, "tokenizer_config.json": settings}
    if kind == "SentencePiece":
        (folder / "spm.model").write_bytes(_sentencepiece())
    elif bare:
        tiny_pipeline(kind).model.save(str(folder))
    else:
        contents["tokenizer.json"] = json.loads(_trained(kind)) | (stored or {})
    for name, content in (contents | (files or {})).items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))
    return folder
