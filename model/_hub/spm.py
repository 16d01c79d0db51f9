"""A SentencePiece model's vocabulary, for a folder that has no tokenizer.json."""

import base64
from pathlib import Path
from typing import Any

from .._core.messages import InputError


def read_sentencepiece(path: Path) -> dict[str, Any]:
    """What tokenizer.json would say of it."""
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except ImportError:
        raise InputError(
            f"{path.parent}: found no tokenizer.json, and reading {path.name} needs sentencepiece"
            ' and protobuf; run `pip install ".[sentencepiece]"` in the project folder'
        ) from None
    model = ModelProto.FromString(path.read_bytes())
    table = base64.b64encode(model.normalizer_spec.precompiled_charsmap)
    return {
        "model": {
            "vocab": [[piece.piece, piece.score] for piece in model.pieces],
            "unk_id": model.trainer_spec.unk_id,
        },
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "added_tokens": [
            {"id": index, "content": piece.piece, "special": True, "normalized": False}
            for index, piece in enumerate(model.pieces)
            if piece.type == piece.CONTROL
        ],
    }
