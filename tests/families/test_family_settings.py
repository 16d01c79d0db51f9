"""What is particular to one family."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_close
from support.peers import needs_peer
from support.tiny_bert import random_batch, tiny_bert, tiny_config

from rawkernels.model import Bert, BertConfig
from rawkernels.model._api.config import config_from_json
from rawkernels.model._families import MODEL_TYPES, family_of

V3 = family_of("deberta-v2").to_json(tiny_config("deberta-v2"))
MODERN, EURO, QWEN = ({"model_type": name} for name in ("modernbert", "eurobert", "qwen3"))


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


@pytest.mark.parametrize(
    ("stored", "changes"),
    [
        (MODERN, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}),
        (MODERN, {"rope_parameters": {"full_attention": {"rope_type": "linear"}}}),
        (MODERN, {"rope_parameters": {"rope_theta": 1e4}}),
        (MODERN, {"local_rope_theta": None}),
        (MODERN, {"layer_types": ["sliding_attention"] * 22}),
        (MODERN, {"sliding_window": 7}),
        (MODERN, {"is_causal": True}),
        (MODERN, {"classifier_pooling": "max"}),
        (EURO, {"rope_parameters": {"rope_type": "llama3"}}),
        (EURO, {"partial_rotary_factor": 0.5}),
        (EURO, {"clf_pooling": "mean"}),
        (QWEN, {"use_sliding_window": True}),
        (QWEN, {"layer_types": ["sliding_attention"] * 32}),
        (QWEN, {"is_causal": False}),
        (QWEN, {"is_causal": None}),
        ({"model_type": "mpnet"}, {"relative_attention_num_buckets": 64}),
        ({"model_type": "mpnet"}, {"pad_token_id": 0}),
        *((V3, {key: 3}) for key in ("conv_kernel_size", "type_vocab_size", "embedding_size")),
        *(
            (V3, {key: not V3[key]})
            for key in ("relative_attention", "share_att_key", "position_biased_input")
        ),
        (V3, {"attention_head_size": 8}),
        (V3, {"norm_rel_ebd": "none"}),
        (V3, {"pos_att_type": "c2p"}),
    ],
    ids=lambda part: part.get("model_type", str(part)),
)
def test_what_we_do_not_compute_is_refused_by_name(stored, changes):
    assert config_from_json(stored, {})
    with pytest.raises(ValueError, match=rf"{next(iter(changes))}[\w.]*: got"):
        config_from_json(stored | changes, {})


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_refuses_what_transformers_reads_for_any_model(model_type):
    stored = family_of(model_type).to_json(tiny_config(model_type))
    assert config_from_json(stored | {"transformers_weights": "model.safetensors"}, {})
    for key, value in {
        "quantization_config": {"bits": 4},
        "per_layer_config": {"1": {"skip": ["mlp"]}},
        "configuration_files": ["config.4.0.0.json"],
        "transformers_weights": "other.safetensors",
    }.items():
        with pytest.raises(ValueError, match=f"{key}: got"):
            config_from_json(stored | {key: value}, {})


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            MODERN | {"global_rope_theta": 8e4, "local_rope_theta": 5e3, "global_attn_every_n_layers": 4},
            {"rope_theta": 8e4, "local_rope_theta": 5e3, "global_attn_every_n_layers": 4},
        ),
        (
            MODERN | {"global_rope_theta": 8e4, "rope_parameters": {"full_attention": {"rope_theta": 50.0}}},
            {"rope_theta": 50},
        ),
        (
            MODERN | {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention"] * 2},
            {"global_attn_every_n_layers": 2},
        ),
        (
            MODERN
            | {"position_embedding_type": "sans_pos", "layer_norm_eps": 1.0, "hidden_dropout_prob": 0.1},
            {"layer_norm_eps": 1e-5, "hidden_dropout_prob": 0},
        ),
        (EURO | {"rope_theta": 25e4, "rope_scaling": None, "clf_pooling": "late"}, {"rope_theta": 25e4}),
        (QWEN | {"rope_theta": 1e6, "rope_parameters": {"rope_theta": 50.0}}, {"rope_theta": 50}),
        (V3 | {"pos_att_type": "p2c|c2p"}, {"position_buckets": 6}),
    ],
)
def test_old_and_new_spellings_are_read_as_transformers_reads_them(tmp_path, stored, expected):
    config = config_from_json(stored, {})
    assert {name: getattr(config, name) for name in expected} == expected
    (tmp_path / "config.json").write_text(json.dumps(stored))
    needs_peer(config.model_type)
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    family = family_of(config.model_type)
    assert family.to_json(BertConfig.from_pretrained(tmp_path)) == family.to_json(config)


def test_a_folders_code_is_neither_needed_nor_named_again(tmp_path):
    tiny_bert("numpy", None, model_type="eurobert").save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(stored | {"auto_map": {"AutoModel": "own.Model"}}))
    Bert.from_pretrained(tmp_path, backend="numpy").save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == stored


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
