"""The drop-in layer: its results, and DeepSpeed's interface."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.deepspeed_layers import make_config, make_layer, step
from support.layer_reference import MEAN_INPUT, MEAN_WEIGHTS, TOLERANCES, random_weights, reference
from support.torch_tensors import assert_tensors_close, to_numpy, to_tensor

from rawkernels.model import LayerConfig
from rawkernels.model.torch import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from rawkernels.model.torch._tensors import backend_for


def test_tensors_go_to_the_back_end_under_test(backend, device):
    assert backend_for(torch.empty(1, device=device)) is backend


@pytest.mark.parametrize("pre", [True, False])
def test_results_recorded_from_deepspeed(device, pre):
    golden, prefix = np.load(Path(__file__).parents[1] / "golden/layer.npz"), "pre_" if pre else "post_"
    layer = make_layer(
        device, hidden_size=64, heads=int(golden["num_heads"]), intermediate_size=128, pre_layer_norm=pre
    )
    layer.load_state_dict({name: torch.tensor(golden[name]) for name in layer.state_dict()})
    for name, actual in step(layer, *(to_tensor(golden[n], device) for n in ("x", "dy", "mask"))).items():
        assert_close(
            name, to_numpy(actual), golden[prefix + ("" if name in ("y", "dx") else "d_") + name], 1e-4
        )


@pytest.mark.parametrize(
    ("hidden", "heads", "mask_shape"), [(128, 2, (3, 1, 1, 37)), (21, 3, (3, 1, 37, 37))]
)
@pytest.mark.parametrize("autocast", [False, True])
def test_with_dropout(device, dtype, hidden, heads, mask_shape, autocast):
    random, config, kind = np.random.default_rng(0), LayerConfig(hidden, heads), getattr(torch, dtype.name)
    weights, mask = random_weights(config, dtype, random), random.standard_normal(mask_shape).astype(dtype)
    x, dy = random.standard_normal((2, 3, 37, hidden)).astype(dtype)
    stored = torch.float32 if autocast else kind
    layer = make_layer(device, 0.1, hidden_size=hidden, heads=heads).to(stored)
    layer.load_state_dict({name: to_tensor(values, device) for name, values in weights.items()})
    torch.manual_seed(1)
    key = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device).cpu().numpy().view("u4")
    torch.manual_seed(1)
    with torch.autocast(device.type, kind, enabled=stored != kind):
        actual = step(
            layer, to_tensor(x, device, stored), to_tensor(dy, device, kind), to_tensor(mask, device, stored)
        )
    assert (actual["y"].dtype, actual["dx"].dtype, actual["norm_w"].dtype) == (kind, stored, stored)
    for name, expected in reference(config, weights, x, dy, mask, key=key).items():
        assert_close(name, to_numpy(actual[name]), expected, TOLERANCES[dtype])


def test_initial_weights_and_biases(device):
    w = {name: torch.tensor(values) for name, values in MEAN_WEIGHTS.items()}
    weights = [
        *w["attn_qkvw"].chunk(3),
        *(w[n] for n in ("attn_ow", "attn_nw", "inter_w", "output_w", "norm_w")),
    ]
    biases = [torch.nn.Parameter(torch.zeros(4)) for _ in range(8)]
    biases[2] = torch.tensor([1.0, 2, 3, 4])
    config = make_config(hidden_size=4, heads=1, intermediate_size=4, initializer_range=-1)
    layer = DeepSpeedTransformerLayer(config, weights, biases)
    assert layer.attn_ob is biases[3] and list(layer.state_dict()) == list(MEAN_WEIGHTS)
    assert_close(
        "y", to_numpy(layer.to(device)(to_tensor(MEAN_INPUT[:, :1], device))), [[[3, 0, 5, 2]]], 1e-5
    )
    with pytest.raises(ValueError, match="initial_biases: got None"):
        DeepSpeedTransformerLayer(config, weights)
    with pytest.raises(ValueError, match=r"initial_weights\[0\]: got shape \[4\]"):
        DeepSpeedTransformerLayer(config, biases, biases)


@pytest.mark.parametrize(("adjust", "deviation"), [(True, 0.05), (False, 0.2)])
def test_initialisation(adjust, deviation):
    layer = DeepSpeedTransformerLayer(
        make_config(hidden_size=64, num_hidden_layers=8, adjust_init_range=adjust)
    )
    assert layer.inter_w.shape == (256, 64) and layer.inter_w.std().item() == pytest.approx(0.2, rel=0.05)
    assert layer.output_w.std().item() == pytest.approx(deviation, rel=0.05)
    assert (layer.norm_w == 1).all() and not layer.attn_qkvb.any()
    layer.init_transformer_weights()
    assert layer.attn_ow.std().item() == pytest.approx(0.2, rel=0.05)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_from_a_file(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps({"heads": 3, "note": "é"}), encoding)
    config = DeepSpeedTransformerConfig.from_json_file(tmp_path / "config.json")
    assert (config.heads, config.note, config.hidden_size) == (3, "é", -1)


@pytest.mark.parametrize(
    "fields",
    [{"hidden_size": -1}, {"heads": 5}, {"attn_dropout_ratio": -1}, {"initializer_range": -1}],
    ids=str,
)
def test_the_layer_checks_the_config(fields):
    config = make_config(**fields)
    with pytest.raises(ValueError, match=f"{next(iter(fields))}: got"):
        DeepSpeedTransformerLayer(config)


def test_copies_and_pickles(device):
    layer, x = make_layer(device, return_tuple=True), torch.randn(2, 5, 16, device=device)
    (y,) = layer(x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x)[0], y)
        torch.nn.init.ones_(other.output_b)
        assert not torch.equal(other(x)[0], y) and torch.equal(layer(x)[0], y)


def test_the_fp16_flag_lets_wide_parameters_take_narrow_input(device):
    layer, x = make_layer(device, fp16=True), torch.randn(2, 5, 16, device=device).half()
    assert torch.equal(layer(x), layer.half()(x))


def test_the_grads_list(device):
    layer, grads = make_layer(device), []
    layer(torch.randn(2, 5, 16, device=device), grads=grads).square().sum().backward()
    labels = [
        "V_W",
        "V_B",
        "O_W",
        "O_B",
        "N2_W",
        "N2_B",
        "int_W",
        "int_B",
        "out_W",
        "out_B",
        "norm_W",
        "norm_B",
    ]
    assert [label for _, label in grads] == labels
    for (gradient, label), parameter in zip(grads, layer.parameters(), strict=True):
        assert torch.equal(gradient, parameter.grad[32:] if label.startswith("V") else parameter.grad)


def test_any_strides(device):
    layer, (x, dy) = make_layer(device), torch.randn(2, 3, 5, 16, device=device)
    mask = torch.tensor([[1, 1, 0, 1, 0]], device=device).expand(3, 5)
    expected = step(layer, x, dy, mask.contiguous())
    layer.inter_w.data = layer.inter_w.data.T.contiguous().T
    unaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for other in (unaligned, x.repeat_interleave(2, 2)[..., ::2]):
        assert_tensors_close(step(layer, other, dy.mT.contiguous().mT, mask), expected, 0)
    row = dy[:1, :1].expand_as(dy)
    assert_tensors_close(step(layer, x, row), step(layer, x, row.contiguous()), 0)


@pytest.mark.parametrize("shape", [(0, 5, 16), (2, 0, 16)])
def test_an_empty_batch(device, shape):
    results = step(make_layer(device), *torch.empty(2, *shape, device=device))
    assert results["y"].shape == shape and not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_states", torch.ones(2, 5, 8)),
        ("hidden_states", torch.ones(5, 16)),
        ("hidden_states", torch.ones(2, 5, 16).half()),
        ("attention_mask", torch.ones(2, 5)),
        ("attention_mask", torch.ones(2, 1, 1, 4)),
        ("head_mask", torch.tensor([1.0, 0])),
        ("layer_head_mask", torch.tensor([1.0, 0])),
        ("encoder_hidden_states", torch.ones(2, 5, 16)),
        ("past_key_value", torch.ones(1)),
        ("output_attentions", torch.tensor(True)),
    ],
)
def test_bad_arguments_are_refused_by_name(device, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name}: got"):
        make_layer(device)(**{"hidden_states": torch.ones(2, 5, 16, device=device), name: value.to(device)})


def test_head_masks_that_change_nothing_are_accepted(device):
    layer, x = make_layer(device), torch.randn(2, 5, 16, device=device)
    assert torch.equal(layer(x, None, [None, None], torch.ones(2)), layer(x))


def test_test_gemm_tunes_once_and_leaves_the_result_alone(backend, device, monkeypatch):
    tuned, (x, dy) = [], torch.randn(2, 3, 5, 16, device=device)
    monkeypatch.setattr(backend, "tune", lambda work: tuned.append(work()), raising=False)
    results = []
    for test_gemm in (True, False):
        torch.manual_seed(0)
        layer = make_layer(device, 0.1, test_gemm=test_gemm)
        results.append([step(layer, x, dy), step(layer, x, dy)][1])
    assert len(tuned) == 1
    assert_tensors_close(*results, 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_that_requires_a_gradient_gets_one_warning_and_no_gradient(device, batch, compiled):
    layer, (x, dy, mask) = make_layer(device), batch
    expected = step(layer, x, dy, mask)
    torch.compiler.reset()
    call = torch.compile(layer, backend="eager", fullgraph=True) if compiled else layer
    with pytest.warns(UserWarning, match="attention_mask requires a gradient") as warned:
        for _ in range(2):
            assert_tensors_close(step(layer, x, dy, mask.requires_grad_(), call), expected, 0)
    assert sum("attention_mask" in str(each.message) for each in warned) == 1 and mask.grad is None
