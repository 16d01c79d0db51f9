"""From a folder's tokenizer files to the pipeline that Transformers' `AutoTokenizer` makes of them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Pipeline

from .._core.messages import InputError, log
from .._families import MODEL_TYPES, family_of
from .folder import CONFIG, read_json
from .options import Options
from .spm import read_sentencepiece
from .tokenizer_classes import CLASSES, PLAIN_CLASSES, Stored, TokenizerClass

PIPELINE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
SHORTEST = 8  # the least length limit: a pair's special tokens must leave room for its texts

_ROLES = "bos", "eos", "unk", "sep", "pad", "cls", "mask"  # in the order in which they are added
_REFUSED = "auto_map", "fast_tokenizer_files", "init_inputs", "vocab", "merges", "post_processor", "gguf_file"
_TOKEN_FIELDS = "single_word", "lstrip", "rstrip", "normalized", "special"


class Loaded(NamedTuple):
    pipeline: Any
    named: Mapping[str, str]  # special tokens by role
    has_types: bool = True  # if not, the model is given no token types
    limit: float = math.inf
    cut_side: str = "right"
    padding: Mapping[str, Any] | None = None  # tokenizer.json's, for those who load that file alone


def load_pipeline(folder: Path, overrides: Mapping[str, Any]) -> Loaded:
    config = Options(folder / SETTINGS, {**Options.read(folder / SETTINGS).values, **overrides})
    for key in _REFUSED:
        config.require(key)
    config.require("fix_mistral_regex", False)
    name = _class_name(folder, config)
    kind = CLASSES.get(name)
    stored = read_json(folder / PIPELINE) if (folder / PIPELINE).is_file() else _vocabulary(folder, kind)
    named, added = _tokens(folder, config, stored, kind)
    if kind:
        _check_agreement(folder, stored, config, name)
        pipeline = kind.build(stored, config, str(named.get("unk")))
    else:
        pipeline = Pipeline.from_file(str(folder / PIPELINE))
    present = set(map(repr, pipeline.get_added_tokens_decoder().values()))
    pipeline.add_tokens([token for token in added if repr(token) not in present])
    pipeline.encode_special_tokens = config.flag("split_special_tokens", False)

    def with_id(role: str) -> tuple[str, int]:
        if role not in named:
            raise config.refusal(f"{role}_token", f"a token, which {name} needs")
        return str(named[role]), pipeline.token_to_id(str(named[role]))

    if kind and kind.brackets:
        pipeline.post_processor = kind.brackets(with_id, config)
    config.require("truncation_side", "left", "right")
    stored_side = (stored.get("truncation") or {}).get("direction", "right").lower()
    inputs = config.get("model_input_names", list)
    return Loaded(
        pipeline,
        {role: str(token) for role, token in named.items()},
        has_types=bool(kind and kind.has_types) if inputs is None else "token_type_ids" in inputs,
        limit=_limit(config),
        cut_side=config.get("truncation_side", str) or stored_side,
        padding=stored.get("padding"),
    )


def _class_name(folder: Path, config: Options) -> str:
    model = Options.read(folder / CONFIG)
    model_type = model.get("model_type", str)
    family = family_of(model_type) if model_type in MODEL_TYPES else None
    if family and family.ignores_named_tokenizer:
        return family.tokenizer_class
    expected = f"one of {', '.join(CLASSES)} or {PLAIN_CLASSES[0]}, which follows {PIPELINE} alone"
    for source in config, model:
        if name := source.get("tokenizer_class", str):
            if name not in PLAIN_CLASSES and name.removesuffix("Fast") not in CLASSES:
                raise source.refusal("tokenizer_class", expected)
            return str(name.removesuffix("Fast"))
    if model_type:
        if not family:
            raise config.refusal("tokenizer_class", f"for a {model_type} model's tokenizer {expected}")
        return family.tokenizer_class
    if (folder / PIPELINE).is_file():
        return PLAIN_CLASSES[0]
    return "BertTokenizer" if (folder / "vocab.txt").is_file() else "RobertaTokenizer"


def _vocabulary(folder: Path, kind: TokenizerClass | None) -> Stored:
    """For a folder without tokenizer.json."""
    words, pieces, merges = (folder / name for name in ("vocab.txt", "vocab.json", "merges.txt"))
    if kind and kind.model == "WordPiece" and words.is_file():
        return {"model": {"vocab": models.WordPiece.read_file(str(words))}}
    if kind and kind.model == "BPE" and pieces.is_file() and merges.is_file():
        vocabulary, pairs = models.BPE.read_file(str(pieces), str(merges))
        return {"model": {"vocab": vocabulary, "merges": pairs}}
    if kind and kind.sentencepiece:
        if (folder / kind.sentencepiece).is_file():
            return read_sentencepiece(folder / kind.sentencepiece)
        raise FileNotFoundError(f"expected tokenizer.json or {kind.sentencepiece}")
    raise FileNotFoundError("expected tokenizer.json, vocab.txt, or vocab.json with merges.txt")


def _check_agreement(folder: Path, stored: Stored, config: Options, name: str) -> None:
    model = stored["model"]
    guess = "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"
    if (found := model.get("type", guess)) != CLASSES[name].model:
        raise InputError(
            f"{folder / PIPELINE} holds a {found} vocabulary, which the tokenizer_class {name} would "
            f"misread; set it to {PLAIN_CLASSES[0]} in {SETTINGS}"
        )
    if (stored.get("normalizer") or {}).get("lowercase") is False and "do_lower_case" not in config.values:
        log.warning(
            f"{folder}: texts are lower-cased, as in Transformers, though {PIPELINE} keeps their case; "
            f'to keep it, put "do_lower_case": false in {SETTINGS}'
        )


def _limit(config: Options) -> float:
    key = "model_max_length" if "model_max_length" in config.values else "max_len"
    limit = config.get(key, int, float)
    if limit is not None and not limit >= SHORTEST:
        raise config.refusal(key, f"at least {SHORTEST}")
    return limit or math.inf


def _token(fields: Mapping[str, Any], **changes: bool) -> Any:
    return AddedToken(fields["content"], **{k: fields[k] for k in _TOKEN_FIELDS if k in fields} | changes)


def _special(source: Options, key: str, value: Any) -> Any:
    """A token's text, or its text with the rules for matching it."""
    text = value.get("content") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise InputError(f"{source.source}: {key}: got {text!r:.80}, expected a string")
    if isinstance(value, str):
        return value
    return _token(value) if "__type" in value else _token(value, special=True)


def _special_tokens(source: Options) -> dict[str, Any]:
    """By role. A role that is set to null has None."""
    values = {
        key: value
        for key, value in source.values.items()
        if key.endswith("_token") and (key[:-6] in _ROLES or isinstance(value, str))
    }
    if isinstance(more := source.values.get("extra_special_tokens"), dict):
        values |= more
    return {
        key.removesuffix("_token"): None if value is None else _special(source, key, value)
        for key, value in values.items()
    }


def _listed(source: Options, key: str) -> list[Any] | None:
    values = source.get(key, list, dict)
    return [_special(source, key, value) for value in values] if isinstance(values, list) else None


def _tokens(
    folder: Path, config: Options, stored: Stored, kind: TokenizerClass | None
) -> tuple[dict[str, Any], list[Any]]:
    """The special tokens by role, and all that are never split, in the order that decides their ids."""
    given = _special_tokens(config)
    extra = _listed(config, "extra_special_tokens")
    if not extra and "additional_special_tokens" in config.values:
        extra = _listed(config, "additional_special_tokens") or []
    if "added_tokens_decoder" in config.values:  # which makes Transformers pass over the older files
        by_id = {int(i): _token(fields) for i, fields in config.part("added_tokens_decoder").values.items()}
    else:
        older = Options.read(folder / SPECIAL_TOKENS)
        given |= _special_tokens(older)
        if (more := _listed(older, "extra_special_tokens")) is not None:
            extra = [*(extra or []), *more]
        special = {str(token) for token in (*given.values(), *(extra or [])) if token}
        by_id = {
            index: AddedToken(text, normalized=text not in special, special=text in special)
            for text, index in Options.read(folder / ADDED_TOKENS).values.items()
        }
        by_id |= {fields["id"]: _token(fields) for fields in stored.get("added_tokens", ())}
        if extra is None:
            extra = _listed(older, "additional_special_tokens")
    if extra is None:
        extra = list(kind.extra_tokens if kind else ())

    defaults = dict(kind.tokens if kind else {})
    if not kind and stored.get("padding"):
        defaults["pad"] = stored["padding"]["pad_token"]
    named = {role: token for role, token in (dict.fromkeys(_ROLES) | defaults | given).items() if token}
    if kind and kind.mask_takes_space and isinstance(named.get("mask"), str):
        named["mask"] = AddedToken(named["mask"], lstrip=True, special=True)

    added = [token for _, token in sorted(by_id.items())]
    known = {str(token) for token in added}
    if not kind:
        known |= {fields["content"] for fields in stored.get("added_tokens", ())}
    for token in (*named.values(), *extra):
        if str(token) not in known:
            added.append(AddedToken(token, special=True) if isinstance(token, str) else token)
            known.add(str(token))
    roles = {str(token) for token in named.values()}
    for token in added:
        if not token.special and str(token) in roles:
            token.special = True
    return named, added


def settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    return dict(json.loads(files.get(SETTINGS, b"{}")))
