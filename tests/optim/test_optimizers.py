import copy
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_close, assert_same_bits
from support.hardships import both_copies, together

from rawkernels._adam import _owners
from rawkernels.model import Adam, Lamb, LayerConfig, Schedule, TransformerLayer

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "optimizers.npz")


@pytest.fixture(autouse=True)
def select(backend, monkeypatch):
    monkeypatch.setenv("RAWKERNELS_BACKEND", backend.spec)


def cut(backend, flat):
    return [backend.asarray(part.copy()) for part in np.split(flat, np.cumsum(GOLDEN["sizes"])[:-1])]


def joined(backend, arrays):
    return np.concatenate([backend.to_numpy(array) for array in arrays])


def full(backend, value, dtype="float32"):
    return backend.asarray(np.full(4, value, np.float32), dtype)


@pytest.mark.parametrize(
    ("key", "kind", "options"),
    [
        ("adam_mode1_correction1", Adam, {}),
        ("adam_mode0_correction0", Adam, {"adam_w_mode": False, "bias_correction": False}),
        ("lamb", Lamb, {}),
    ],
)
def test_matches_deepspeed(backend, key, kind, options):
    params = cut(backend, GOLDEN["start"])
    optimizer = kind(params, lr=0.01, weight_decay=0.1, **options)
    for grad in GOLDEN["grads"]:
        optimizer.step(cut(backend, grad))
    assert_close(key, joined(backend, params), GOLDEN[key], 1e-5)


def test_groups_schedule_and_clipping_follow_torch(backend):
    params = cut(backend, GOLDEN["start"])
    group = {"lr": 0.03, "weight_decay": 0.0, "betas": (0.8, 0.9)}
    optimizer = Adam(
        params,
        lr=0.01,
        eps=0.01,
        weight_decay=0.1,
        max_grad_norm=1.0,
        schedule=Schedule(2, 6),
        groups=[{"params": [1, 3], **group}],
    )
    theirs = [torch.tensor(backend.to_numpy(p)) for p in params]
    groups = [{"params": theirs[1::2], **group}, {"params": theirs[::2]}]
    peer = torch.optim.AdamW(groups, lr=0.01, eps=0.01, weight_decay=0.1)
    schedule = transformers.get_linear_schedule_with_warmup(peer, 2, 6)
    for grad in GOLDEN["grads"]:
        grads = cut(backend, grad)
        assert optimizer.current_lr == pytest.approx(schedule.get_last_lr()[1])
        optimizer.step(grads)
        for tensor, part in zip(theirs, grads, strict=True):
            tensor.grad = torch.tensor(backend.to_numpy(part))
        assert optimizer.grad_norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(theirs, 1.0)), 1e-5)
        peer.step()
        schedule.step()
    assert_close("params", joined(backend, params), torch.cat(theirs), 1e-6)


def test_schedules():
    assert [Schedule(2, 6, "cosine")(s) for s in (0, 1, 2, 4, 6, 9)] == pytest.approx([0, 0.5, 1, 0.5, 0, 0])
    assert [Schedule(2)(s) for s in (1, 1000)] == [0.5, 1]
    with pytest.raises(ValueError, match="total_steps: got 3, expected at least 5"):
        Schedule(5, 3)


def test_each_parameter_counts_its_own_steps(backend):
    params = {"a": full(backend, 1), "b": full(backend, 1), "empty": backend.zeros(0)}
    optimizer, one = Adam(params, lr=0.1), full(backend, 1)
    optimizer.step({"a": one, "b": one, "empty": backend.zeros(0)})
    optimizer.step({"a": one, "b": None})
    assert joined(backend, params.values()) == pytest.approx([0.8] * 4 + [0.9] * 4, 1e-5)
    assert (optimizer.counters["a"], optimizer.counters["b"]) == (2, 1)
    optimizer.step({"b": one})
    assert joined(backend, params.values()) == pytest.approx([0.8] * 8, 1e-5)


def test_mixed_types_and_strides(backend):
    wide = backend.asarray(np.ones(8, np.float32))
    params = [full(backend, 1, "float16"), full(backend, 1, "bfloat16"), wide[::2]]
    Adam(params, lr=0.1).step([full(backend, 1, p.dtype) for p in params])
    assert [float(backend.to_numpy(p)[3]) for p in params[:2]] == [float(np.float16(0.9)), 0.8984375]
    assert backend.to_numpy(wide) == pytest.approx([0.9, 1] * 4, 1e-5)


def test_trust_ratios(backend):
    params = {"big": full(backend, 1000), "zero": full(backend, 0), "plain": full(backend, 2)}
    optimizer = Lamb(params, betas=(0, 0), max_coeff=5)
    optimizer.step(dict.fromkeys(params, full(backend, 3)))
    assert optimizer.trust_ratios == pytest.approx({"big": 5, "zero": 1, "plain": 2}, 1e-5)


def test_dynamic_loss_scale_skips_overflows(backend):
    param = full(backend, 1)
    optimizer = Adam([param], lr=0.1, loss_scale="dynamic")
    for scale in 2**16, 2**15:
        optimizer.step([full(backend, np.inf)])
        assert optimizer.loss_scale == scale
    optimizer.step([full(backend, 2**15)])
    assert (optimizer.skipped_steps, optimizer.counters) == (2, {0: 1})
    assert optimizer.state_dict()["exp_avg.0"] == pytest.approx([0.1] * 4, 1e-5)
    assert backend.to_numpy(param) == pytest.approx([0.9] * 4, 1e-5)


@pytest.mark.parametrize("kind", [Adam, Lamb])
def test_resume_is_exact(backend, kind):
    def make(flat):
        params = cut(backend, flat)
        return params, kind(params, lr=0.01, schedule=Schedule(1, 9), loss_scale="dynamic")

    params, optimizer = make(GOLDEN["start"])
    for grad in GOLDEN["grads"][0], *np.full_like(GOLDEN["grads"][:2], np.nan), GOLDEN["grads"][1]:
        optimizer.step(cut(backend, grad))
    copies, resumed = make(joined(backend, params))
    resumed.load_state_dict(optimizer.state_dict())
    for grad in GOLDEN["grads"][2:]:
        optimizer.step(cut(backend, grad))
        resumed.step(cut(backend, grad))
    assert_same_bits("params", joined(backend, copies), joined(backend, params))
    assert (resumed.loss_scale, resumed.skipped_steps, resumed.steps) == (2**15, 2, 7)


@both_copies
def test_a_copy_steps_its_own_arrays(duplicate):
    params, one = [np.ones(4, np.float32)], [np.ones(4, np.float32)]
    optimizer = Adam(params, lr=0.1)
    optimizer.step(one)
    copies, twin = duplicate((params, optimizer))
    twin.step(one)
    assert (params[0][0], copies[0][0], twin.counters) == (pytest.approx(0.9), pytest.approx(0.8), {0: 2})


def test_a_copy_of_arrays_on_the_device(backend):
    optimizer = Adam([backend.zeros(4)], lr=0.1)
    if backend.name == "sycl":
        with pytest.raises(TypeError, match=r"params: got dpnp arrays, .* state_dict"):
            copy.deepcopy(optimizer)
        return
    twin = copy.deepcopy(optimizer)
    twin.step([full(backend, 1)])
    assert joined(backend, optimizer.params + twin.params) == pytest.approx([0] * 4 + [-0.1] * 4, 1e-4)


def test_names_that_a_state_would_confuse(backend):
    with pytest.raises(ValueError, match="params: got two names"):
        Adam({1: full(backend, 1), "1": full(backend, 1)})


def test_a_tensor_whose_storage_is_swapped(backend, device):
    param, one = torch.ones(4, device=device), [torch.ones(4, device=device)]
    optimizer = Adam([param], lr=0.1)
    optimizer.step(one)
    param.data = torch.full((4,), 5.0, device=device)
    optimizer.step(one)
    assert param.tolist() == pytest.approx([4.9] * 4, rel=1e-5)
    param.resize_(1000)
    with pytest.raises(ValueError, match=r"params\[0\]: got shape \[1000\], expected \[4\]"):
        optimizer.step(one)


def test_no_thread_loses_a_step(backend):
    param, one = full(backend, 1), [full(backend, 1)]
    optimizer = Adam([param], lr=0.01)
    together(backend, *[lambda: [optimizer.step(one) for _ in range(10)]] * 3)
    assert (optimizer.steps, optimizer.counters) == (30, {0: 30})
    assert backend.to_numpy(param) == pytest.approx([0.7] * 4, 1e-4)


def test_a_layer_computes_with_its_updated_weights(backend, dtype):
    config = LayerConfig(16, 2, 32, attn_dropout=0, hidden_dropout=0)
    layer, fresh = (TransformerLayer(config, backend=backend, dtype=dtype) for _ in range(2))
    x = backend.asarray(np.random.default_rng(0).standard_normal((2, 5, 16), np.float32), dtype)
    before = backend.to_numpy(layer.forward(x))
    layer.backward(x)
    Adam(layer.params, lr=0.05).step()
    fresh.load_state_dict(layer.state_dict())
    after = backend.to_numpy(layer.forward(x))
    assert_same_bits("output", after, backend.to_numpy(fresh.forward(x)))
    assert np.abs(after.astype(float) - before.astype(float)).max() > 0.05


def test_a_dropped_optimizer_keeps_its_moments_until_its_step_is_done(backend, monkeypatch):
    optimizer = Adam(TransformerLayer(LayerConfig(16, 2, 32), backend=backend).params)
    optimizer.step()
    moment, alive = weakref.ref(_owners([[optimizer._state.m["inter_w"]]])[0]), []
    wait = backend.synchronize
    monkeypatch.setattr(backend, "synchronize", lambda: (wait(), alive.append(moment() is not None)))
    del optimizer
    assert moment() is None
    assert any(alive) == (backend.name != "cuda")  # CUDA frees in stream order


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr: got -1"),
        ({"betas": 0.9}, "betas: got 0.9"),
        ({"max_grad_norm": -1}, "max_grad_norm: got"),
        ({"schedule": "linear"}, "schedule: got"),
        ({"loss_scale": "on"}, "loss_scale: got"),
        ({"lr": 1e39}, "lr: got 1e.39, expected a number that float32 can hold"),
        ({"groups": [{"params": 5}]}, r"groups\[0\]: got .* expected a mapping with a list"),
        ({"groups": [{"params": ["c"]}]}, r"groups\[0\]: got 'c'"),
        ({"groups": [{"params": ["a"]}, {"params": ["a"]}]}, r"groups\[1\]: got 'a'"),
        ({"groups": [{"params": ["a"], "decay": 0}]}, r"groups\[0\]: got 'decay'"),
    ],
)
def test_bad_settings(backend, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Adam({"a": full(backend, 1)}, **options)


def test_bad_gradients_and_state_change_nothing(backend):
    params = {"a": full(backend, 1), "b": full(backend, 1)}
    optimizer, one = Adam(params), full(backend, 1)
    for grads in None, [one], {"c": one}, [one, backend.zeros(3)], [one, params["a"]]:
        with pytest.raises(ValueError, match="grads"):
            optimizer.step(grads)
    state = optimizer.state_dict() | {"exp_avg.a": np.ones(4), "steps": 3}
    for wrong in (
        {"exp_avg_sq.b": np.ones(5)},
        {"exp_avg.c": np.ones(4)},
        {"step.a": [-1]},
        {"gradient_state": np.zeros(8)},
    ):
        with pytest.raises(ValueError, match="state"):
            optimizer.load_state_dict(state | wrong)
    assert joined(backend, params.values()).tolist() == [1] * 8
    assert optimizer.steps == 0 and not optimizer.state_dict()["exp_avg.a"].any()
