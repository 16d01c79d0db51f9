import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.unit_parameters import assert_all, joined, ones

import rawkernels
from rawkernels.model.torch import FusedAdam, FusedLamb

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "optimizers.npz")
SHAPES = [(5, 7), (), (0, 3), (130,), (2, 3, 4, 5)]


def random_params(device):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device) for shape in SHAPES]
    params[-1] = params[-1].to(memory_format=torch.channels_last)
    return [torch.nn.Parameter(param) for param in params]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


@pytest.mark.parametrize(
    ("key", "kind", "options"),
    [
        ("adam_mode1_correction1", FusedAdam, {}),
        ("adam_mode0_correction0", FusedAdam, {"adam_w_mode": False, "bias_correction": False}),
        ("lamb", FusedLamb, {}),
    ],
)
def test_matches_deepspeed(device, key, kind, options):
    def cut(flat):
        return torch.tensor(flat, device=device).split(GOLDEN["sizes"].tolist())

    params = [torch.nn.Parameter(part) for part in cut(GOLDEN["start"])]
    optimizer = kind(params, lr=0.01, weight_decay=0.1, **options)
    for grads in GOLDEN["grads"]:
        for param, grad in zip(params, cut(grads), strict=True):
            param.grad = grad
        optimizer.step()
    assert_close(key, joined(params), GOLDEN[key], 1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adam_w_mode": False},
        {"amsgrad": True},
        {"maximize": True, "adam_w_mode": False},
        {"lr": "tensor"},
    ],
    ids=str,
)
def test_follows_torch_for_100_steps(device, options):
    def train(kind, options):
        params, generator = random_params(device), torch.Generator().manual_seed(1)
        groups = [{"params": params[:2], "betas": (0.8, 0.9), "weight_decay": 0.0}, {"params": params[2:4]}]
        optimizer = kind(groups, **{"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1} | options)
        optimizer.add_param_group({"params": params[4:], "lr": 0.02})
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 100)
        for step in range(100):
            optimizer.zero_grad()
            for i, param in enumerate(params):
                if (step + i) % 17:
                    param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))
            optimizer.step()
            schedule.step()
        return joined(params)

    ours = options | ({"lr": torch.tensor(0.01, device=device)} if "lr" in options else {})
    theirs = {name: value for name, value in options.items() if name not in ("adam_w_mode", "lr")}
    peer = torch.optim.Adam if "adam_w_mode" in options else torch.optim.AdamW
    assert_close("params", train(FusedAdam, ours), train(peer, theirs), 1e-5)


@pytest.mark.parametrize("kind", [FusedAdam, FusedLamb])
def test_any_strides(device, kind):
    start, grad = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).to(device)
    wide = start.repeat_interleave(2, dim=1)
    params = [
        torch.nn.Parameter(p) for p in (start.clone(), start.T.contiguous().T, wide[:, ::2], start.clone())
    ]
    for param, layout in zip(params, (grad, grad, grad, grad.T.contiguous().T), strict=True):
        param.grad = layout
    optimizer = kind(params, lr=0.1)
    for _ in range(2):
        optimizer.step()
    for param in params[1:]:
        torch.testing.assert_close(param, params[0])
    assert torch.equal(wide[:, 1::2], start) and not torch.equal(params[0], start)


def test_closure_counters_and_versions(device):
    a, b = params = ones(device, 2)
    optimizer = FusedAdam(params, lr=0.1)
    optimizer.step()

    def closure():
        optimizer.zero_grad()
        loss = a.sum()
        loss.backward()
        return loss

    stale = (a * a).sum()
    assert optimizer.step(closure).item() == pytest.approx(1.8, 1e-5)
    assert_all(params, [0.8, 0.8, 0.9, 0.9])
    assert [optimizer.state[p]["step"].item() for p in (a, b)] == [2, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_mixed_types_and_master_weights(device):
    def after(steps, **options):
        params = [ones(device, 1, dtype)[0] for dtype in (torch.float16, torch.float32, torch.bfloat16)]
        optimizer = FusedAdam(params, **options)
        for _ in range(steps):
            optimizer.step()
        return [param[0].item() for param in params], optimizer.state[params[0]]

    for fp32_moments, dtype in (True, torch.float32), (False, torch.float16):
        values, state = after(1, lr=0.1, fp32_moments=fp32_moments)
        assert values == pytest.approx([0.89990234, 0.9, 0.8984375], 1e-5) and state["exp_avg"].dtype == dtype
    assert after(40, lr=1e-4)[0] == pytest.approx([1, 0.996, 1], 1e-5)  # each step is rounded away
    assert after(40, lr=1e-4, master_weights=True)[0] == pytest.approx([0.99609375, 0.996, 0.99609375], 1e-5)


@pytest.mark.parametrize("kind", [FusedAdam, FusedLamb])
def test_wide_state_of_a_narrow_parameter_survives_saving(device, kind):
    params = ones(device, 1, torch.float16)
    params[0].grad.fill_(1e-3)
    optimizer, resumed = (kind(params, master_weights=True) for _ in range(2))
    optimizer.step()
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    twin = copy.deepcopy(optimizer)
    for other in resumed, twin:
        torch.testing.assert_close(
            other.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )
    assert resumed.state[params[0]]["exp_avg_sq"][0].item() == pytest.approx(1e-9, 1e-2)
    twin.step()


@pytest.mark.parametrize("source", ["torch", "deepspeed", "apex"])
def test_resumes_from_other_optimizers(device, source):
    params = ones(device, 2)
    peer = torch.optim.AdamW(params, lr=0.1, weight_decay=0)
    for _ in range(3):
        peer.step()
    saved = copy.deepcopy(peer.state_dict())
    if source != "torch":
        group = {
            key: saved["param_groups"][0][key] for key in ("params", "lr", "betas", "eps", "weight_decay")
        }
        saved["param_groups"] = [
            group | {"bias_correction": True} | ({"step": 3} if source == "apex" else {})
        ]
        for state, step in zip(saved["state"].values(), (0, 3), strict=True):
            state.pop("step") if source == "apex" else state.update(step=step)
    optimizer = FusedAdam(params)
    optimizer.load_state_dict(saved)
    optimizer.step()
    assert_all(params, 0.6)
    assert_all([saved["state"][0]["exp_avg"]], 0.271)  # the checkpoint is not written to
    peer.load_state_dict(through_a_file(optimizer.state_dict()))
    peer.step()
    assert_all(params, 0.5)


def test_a_wrong_checkpoint_changes_nothing(device):
    params = ones(device)
    optimizer, other = FusedAdam(params, lr=0.1), FusedAdam(random_params(device)[:1])
    optimizer.step()
    other.param_groups[0]["params"][0].sum().backward()
    other.step()
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0: got shape \[5, 7\], expected \[2\]"):
        optimizer.load_state_dict(other.state_dict())
    optimizer.step()
    assert_all(params, 0.8)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [(FusedAdam, {}), (FusedLamb, {}), (FusedLamb, {"max_grad_norm": 9})]
)
def test_grad_scaler(device, kind, options, unscale):
    (param,) = params = ones(device)
    optimizer = kind(params, lr=0.1, **options)
    for second in torch.inf, 1:
        scaler = torch.amp.GradScaler(param.device.type, init_scale=1024)
        optimizer.zero_grad()
        scaler.scale(param @ torch.tensor([1.0, second], device=device)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        if kind is FusedAdam or second != 1:
            assert_all(params, 0.9 if second == 1 else 1)
    state = optimizer.state[param]
    assert_all([state["exp_avg"][0], state["exp_avg_sq"][0], state["step"]], [0.1, 0.001, 1])


def test_deepspeeds_attributes(device):
    (param,) = params = ones(device)
    assert [FusedAdam(params, adam_w_mode=mode).adam_w_mode for mode in (True, False)] == [1, 0]
    optimizer = FusedAdam([{"params": params, "step": 3}], weight_decay=2.0)
    optimizer.adam_w_mode = 0
    optimizer.step()
    assert_all([optimizer.state[param]["exp_avg"][0], optimizer.state[param]["step"]], [0.3, 4])
    assert optimizer.set_grad_none and optimizer.multi_tensor_adam is rawkernels.multi_tensor_adam
    lamb = FusedLamb(params, eps_inside_sqrt=True, max_coeff=0.25)
    lamb.step()
    assert lamb.eps_mode == 0 and [ratio.item() for ratio in lamb.lamb_coeffs] == [0.25]


def test_lamb_clips_by_the_norm_of_all_groups_and_reports_its_ratios(device):
    a, b = ones(device, 2)
    a.data.fill_(100)
    optimizer = FusedLamb([{"params": [a]}, {"params": [b]}], betas=(0, 0), max_grad_norm=0.5, max_coeff=7)
    optimizer.step()
    assert_all([optimizer.state[p]["exp_avg"] for p in (a, b)], 0.25)
    assert optimizer.get_lamb_coeffs() == pytest.approx([7, 1], 1e-5)


def test_bad_input(device):
    (param,) = params = ones(device)
    for options in {"lr": -1}, {"betas": (0.9, 1)}, {"eps": None}:
        with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}"):
            FusedAdam(params, **options)
    with pytest.raises(ValueError, match="amsgrad"):
        FusedLamb(params, amsgrad=True)
    optimizer = FusedAdam(params, lr=0.1)
    optimizer.step()
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse gradient"):
        optimizer.step()
    assert_all(params, 0.9)


@pytest.mark.gpu
def test_on_a_side_stream_with_no_wait(device):
    (param,) = params = ones(device)
    optimizer = FusedAdam(params, lr=0.0)
    optimizer.step()  # compiles
    optimizer, side = FusedAdam(params, lr=0.1), torch.cuda.Stream()
    param.grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        param.grad.fill_(1)
        optimizer.step()
        seen = param.detach().clone()
    side.synchronize()
    assert_all([seen], 0.9)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [FusedAdam, FusedLamb])
def test_in_a_cuda_graph(device, kind):
    params, plain = ones(device, 40), ones(device, 40)
    lr, graph = torch.tensor(0.1, device=device), torch.cuda.CUDAGraph()
    optimizer, eager = kind(params, lr=lr), kind(plain, lr=lr)
    optimizer.step()
    eager.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rate in 0.2, 0.05:
        lr.fill_(rate)
        graph.replay()
        eager.step()
    assert torch.equal(joined(params), joined(plain))
