"""Small random models and batches, and the real checkpoints."""

import os
from pathlib import Path

import numpy as np
import pytest

from rawkernels.model import Bert, BertConfig
from rawkernels.model._families import family_of
from rawkernels.model._hub.folder import model_folder

VOCABULARY, LABELS = 67, 5
NEWER_TYPES = "modernbert", "deberta-v2", "mpnet", "eurobert", "qwen3"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_OWN = {  # so that short sequences pass the windows and buckets
    "modernbert": {"local_attention": 6, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    "deberta-v2": {"position_buckets": 6, "max_relative_positions": 10},
    "eurobert": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 48},
}


def tiny_config(model_type="bert", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    sizes |= {
        "num_hidden_layers": 2,
        "max_position_embeddings": 160,
        "pad_token_id": int(model_type in ("roberta", "xlm-roberta", "camembert", "mpnet")),
    }
    return BertConfig(**sizes | _OWN.get(model_type, {}) | changes, model_type=model_type)


def features_of(model_type):
    """What its tiny model needs of a back end."""
    family, config = family_of(model_type), tiny_config(model_type)
    return family.architecture(config, family.head(config, None, 0)).features


def tiny_bert(backend, head, dtype="float32", model_type="bert", **changes):
    """With noise on every weight, so that no bias is 0 and no gain is 1."""
    labels = LABELS if head in ("classify", "multilabel", "tag") else None
    bert = Bert(tiny_config(model_type, **changes), head, num_labels=labels, backend=backend, dtype=dtype)
    random = np.random.default_rng(1)
    bert.load_state_dict(
        {k: w + 0.08 * random.standard_normal(w.shape) for k, w in bert.state_dict().items()}
    )
    return bert


def random_batch(head, lengths=(13, 4, 9), seed=0):
    """(input_ids, attention_mask, labels), padded on the right."""
    random = np.random.default_rng(seed)
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = random.integers(2, VOCABULARY, mask.shape)
    if head == "mlm":
        return ids, mask, np.where(mask & (random.random(mask.shape) < 0.4), (ids * 7) % VOCABULARY, -100)
    if head == "tag":
        return ids, mask, np.where(mask & (random.random(mask.shape) < 0.8), ids % LABELS, -100)
    if head == "multilabel":
        return ids, mask, ids[:, :1] // 2 ** np.arange(LABELS) % 2
    if head == "embed":  # anchors and positives in turn, and perhaps a negative
        following = np.arange(1, len(ids) + 1)
        return ids, mask, np.where((following % 2 == 1) & (following < len(ids)), following, -100)
    if head in ("regress", "rerank"):
        return ids, mask, ids[:, 0] / VOCABULARY
    return ids, mask, ids[:, 0] % LABELS


def gradients(bert):
    return {name: bert.backend.to_numpy(grad) for name, grad in bert.grads.items()}


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()])


def checkpoint(name, weights=True):
    """A hub model's folder. Offline, RAWKERNELS_TEST_MODELS may name a folder of copies, by last name."""
    copies = os.environ.get("RAWKERNELS_TEST_MODELS")
    try:
        return model_folder(Path(copies, name.partition("/")[2]) if copies else name, weights)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
