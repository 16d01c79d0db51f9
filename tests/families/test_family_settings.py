"""What is particular to one family."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_close
from support.tiny_bert import random_batch, tiny_bert, tiny_config

from rawkernels.model import Bert, BertConfig
from rawkernels.model._api.config import config_from_json


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "distilbert", "layer_norm_eps": 1e-5}, "layer_norm_eps: got 1e-05, expected 1e-12"),
        ({"model_type": "distilbert", "type_vocab_size": 3}, "type_vocab_size: got 3, expected 0"),
        ({"embedding_size": 128}, "embedding_size: got 128, expected None for bert"),
        ({"model_type": "electra", "embedding_size": 0}, "embedding_size: got 0"),
    ],
)
def test_settings_that_a_family_lacks_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        BertConfig(**settings)


def test_a_fault_in_a_file_is_named_as_the_file_spells_it():
    with pytest.raises(ValueError, match=r"config.json: activation: got 'mish'"):
        config_from_json({"model_type": "distilbert", "activation": "mish"}, {})


def test_distilbert_reads_both_spellings_of_a_size_as_transformers_does(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "distilbert", "dim": 24, "hidden_size": 48})
    )
    expected = transformers.AutoConfig.from_pretrained(tmp_path).dim
    assert BertConfig.from_pretrained(tmp_path).hidden_size == expected


def test_distilberts_sinusoidal_positions_are_loaded_but_not_drawn():
    stored = {"model_type": "distilbert", "sinusoidal_pos_embds": True}
    assert config_from_json(stored, {}).model_type == "distilbert"
    with pytest.raises(ValueError, match="sinusoidal_pos_embds: got True"):
        config_from_json(stored, {}, from_scratch=True)


def test_distilbert_refuses_a_second_token_type():
    bert, ids = tiny_bert("numpy", None, model_type="distilbert").eval(), random_batch(None)[0]
    assert (bert(ids, token_type_ids=0 * ids) == bert(ids)).all()
    with pytest.raises(ValueError, match="this model has no token types"):
        bert(ids, token_type_ids=np.ones_like(ids))


def test_electras_discriminator_opens_without_a_head(tmp_path):
    sizes = {
        name: getattr(tiny_config(), name) for name in ("vocab_size", "hidden_size", "num_hidden_layers")
    }
    peer = transformers.ElectraForPreTraining(transformers.ElectraConfig(**sizes, embedding_size=64)).eval()
    peer.save_pretrained(tmp_path)
    bert, ids = Bert.from_pretrained(tmp_path, backend="numpy"), random_batch(None)[0]
    assert bert.head is None and not bert.initialized
    assert_close("hidden", bert(ids), peer.electra(torch.tensor(ids))[0].detach(), 1e-4)
