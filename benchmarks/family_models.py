"""The published shapes of the encoders after BERT, with random weights, and a batch for each one's head."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import inputs
from .inputs import UNSCORED, Shape
from .worker import Bench

CHECKED_LAYERS = 3  # which have each kind of ModernBERT's

_TOY = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOY |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 8, "local_attention": 8}
_TOY |= {"position_buckets": 8, "pad_token_id": 1}
_BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072}
_DROPOUTS = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), inputs.DROPOUT)


class Model(NamedTuple):
    head: Literal["mlm", "classify", "embed"]
    config: Mapping[str, Any]  # as in config.json
    shape: Shape = Shape(32, 512)  # only its batch and length count

    def scaled(self, smoke: bool) -> "Model":
        if not smoke:
            return self
        config = {key: _TOY.get(key, value) for key, value in self.config.items()}
        return Model(self.head, config, Shape(4, 16))

    def changed(self, **settings: Any) -> "Model":
        return self._replace(config={**self.config, **settings})

    def shallow(self) -> "Model":
        return self.changed(num_hidden_layers=min(self.config["num_hidden_layers"], CHECKED_LAYERS))

    def folder(self, bench: Bench) -> Path:
        """One that holds only its config.json."""
        (bench.scratch / "config.json").write_text(json.dumps(self.config))
        return bench.scratch

    def batch(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ids and labels. A classifier's are of one class, so that a few steps lower the loss."""
        ids, labels = inputs.masked_batch(self.shape._replace(vocabulary=self.config["vocab_size"]))
        rows, pairs = np.arange(len(ids)), len(ids) // 2
        if self.head == "embed":  # the first half are anchors, and the second their positives
            return ids, np.where(rows < pairs, rows + pairs, UNSCORED)
        return ids, labels if self.head == "mlm" else np.zeros_like(rows)


BERT = Model("classify", {"model_type": "bert", "vocab_size": 30522, **_BASE, **_DROPOUTS})
MPNET = BERT.changed(model_type="mpnet", vocab_size=30527, max_position_embeddings=514)
DEBERTA = BERT.changed(
    model_type="deberta-v2",
    vocab_size=128100,
    position_buckets=256,
    relative_attention=True,
    share_att_key=True,
    position_biased_input=False,
    norm_rel_ebd="layer_norm",
    pos_att_type="p2c|c2p",
)
MODERNBERT = Model("mlm", {"model_type": "modernbert", **_BASE}).changed(
    vocab_size=50368, num_hidden_layers=22, intermediate_size=1152, local_attention=128, pad_token_id=50283
)
QWEN3 = Model("embed", {"model_type": "qwen3", "vocab_size": 151669, "rope_theta": 1e6}).changed(
    hidden_size=1024,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    intermediate_size=3072,
)
