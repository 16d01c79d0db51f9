"""Uses of the drop-in layer that could crash it or corrupt a gradient. Each is right, or raises."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.deepspeed_layers import make_config, make_layer, step
from support.torch_tensors import assert_tensors_close
from support.unit_parameters import assert_all, ones
from torch.autograd import forward_ad

from rawkernels.model.torch import DeepSpeedTransformerLayer, FusedAdam
from rawkernels.model.torch._operator import flatten_weights


def test_backward_again_needs_retain_graph_and_gives_the_same_bits(device, batch):
    layer, (x, dy, mask) = make_layer(device, 0.2, normalize_invertible=True, gelu_checkpoint=True), batch
    leaves = {"x": x.clone().requires_grad_(), **dict(layer.named_parameters())}
    y = layer(leaves["x"], mask)
    first, second = (torch.autograd.grad(y, [*leaves.values()], dy, retain_graph=r) for r in (True, False))
    assert_tensors_close(dict(enumerate(second)), dict(enumerate(first)), 0)
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(dy)


def test_a_second_derivative_is_refused(device, batch):
    x = batch[0].clone().requires_grad_()
    (dx,) = torch.autograd.grad(make_layer(device)(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="layers_backward"):
        dx.sum().backward()


def test_forward_mode_is_refused_not_zero(device, batch):
    layer, (x, dy, _) = make_layer(device), batch
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (dy,))
    y = layer(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.autograd.grad(y, layer.inter_w, forward_ad.make_dual(dy.clone(), x))


def test_vmap_and_a_batch_of_gradients(device, batch):
    layer, (x, dy, _) = make_layer(device).requires_grad_(False), batch
    expected, x = step(layer, x, dy)["dx"], x.clone().requires_grad_()
    (mapped,) = torch.autograd.grad(torch.vmap(layer)(x[None]), x, dy[None])
    (batched,) = torch.autograd.grad(layer(x), x, torch.stack([x.detach(), dy]), is_grads_batched=True)
    assert torch.equal(mapped, expected) and torch.equal(batched[1], expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, mask: x.add_(1), "inplace operation"),
        (lambda x, mask: mask.add_(1), "inplace operation"),
        (lambda x, mask: x.untyped_storage().resize_(0), "hidden_states: .* without memory"),
        (lambda x, mask: setattr(x, "data", x.data[:1]), "got shape"),
    ],
    ids=["x", "mask", "offloaded", "shortened"],
)
def test_inputs_that_change_before_backward_are_refused(device, batch, change, message):
    x, dy, mask = (tensor.clone() for tensor in batch)
    y = make_layer(device)(x, mask)
    change(x, mask)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        y.backward(dy)


def test_saved_bytes_that_a_hook_has_spoiled_are_refused(device, batch):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        y = make_layer(device)(batch[0])
    with pytest.raises(ValueError, match=r"saved: got .* of torch\.float32"):
        y.backward(batch[1])


def test_parameters_that_change_before_backward_leave_the_gradients_alone(device, batch):
    layer = make_layer(device)
    expected = step(layer, *batch)

    def forward_and_change(*inputs):
        y = layer(*inputs)
        torch.nn.init.zeros_(layer.inter_w)
        layer.attn_ow.data = torch.zeros_like(layer.attn_ow)
        return y

    assert_tensors_close(step(layer, *batch, call=forward_and_change), expected, 0)
    assert not step(layer, *batch)["attn_qkvw"].any()


def test_tied_parameters_get_the_sum_of_their_gradients(device, batch):
    layer = make_layer(device)
    expected = step(layer, *batch)
    layer.norm_w = layer.attn_nw
    expected["attn_nw"] = expected["attn_nw"] + expected.pop("norm_w")
    assert_tensors_close(step(layer, *batch), expected, 1e-6)


def test_a_transposed_parameter_is_refused(device, batch):
    layer = make_layer(device)
    layer.inter_w.data = layer.inter_w.data.T
    with pytest.raises(ValueError, match=r"inter_w: got shape \[16, 64\], expected \[64, 16\]"):
        layer(batch[0])


def test_tensors_whose_memory_is_not_their_values(device, batch):
    layer, (x, dy, mask) = make_layer(device), batch
    negated = [torch._neg_view(-tensor) for tensor in batch]
    assert_tensors_close(step(layer, *negated), step(layer, *batch), 0)
    windows = x.flatten()[:112].as_strided(x.shape, (1, 4, 2))
    assert_tensors_close(step(layer, windows, windows), step(layer, *[windows.contiguous()] * 2), 0)
    zeros = step(layer, x, dy, mask, call=lambda *inputs: layer(*inputs).sgn())  # which autograd never stores
    assert not zeros["dx"].any() and not zeros["inter_w"].any()


def test_other_layouts_devices_and_types_are_refused(device, batch):
    layer, (x, _, mask) = make_layer(device), batch
    for arguments, message in [
        ((x.to_sparse(),), "hidden_states: got a sparse"),
        ((x, mask.to_sparse()), "attention_mask: got a sparse"),
        ((x, mask.to(torch.float8_e4m3fn)), "attention_mask: got dtype"),
        ((x, mask.to("cpu" if x.is_cuda else "meta")), "attention_mask: got a tensor on"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*arguments)
    with pytest.raises(ValueError, match="weights: got a tensor on"):
        make_layer("cpu" if x.is_cuda else "meta")(x)


@pytest.mark.parametrize("starts", [[], [1, 21], [0, 5, 99], [0, 30, 21], [0, 2, 21]], ids=str)
def test_the_operator_checks_its_offsets(device, batch, starts):
    layer, offsets = make_layer(device), torch.tensor(starts, dtype=torch.int32, device=device)
    weights, x = flatten_weights([[p] for p in layer.parameters()], torch.float32), batch[0].flatten(0, 1)
    with pytest.raises(ValueError, match="offsets: got"):
        torch.ops.rawkernels.layers(x, weights, None, offsets, None, layer._layer_text, 16, False)


def test_two_threads_share_a_layer(device, batch):
    layer, (x, dy, mask) = make_layer(device), batch

    def gradient(scale):
        return torch.autograd.grad(layer(scale * x, mask), layer.inter_w, dy)[0]

    with ThreadPoolExecutor(2) as pool:
        together = dict(enumerate(pool.map(gradient, range(1, 13))))
    assert_tensors_close(together, dict(enumerate(map(gradient, range(1, 13)))), 0)


def test_lack_of_memory_says_how_much_and_what_to_lower(device, batch, monkeypatch):
    layer, (x, dy, _) = make_layer(device), batch
    y, empty = layer(x), torch.empty
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda size, **options: empty(2**60, **options))
        for which, call in ("forward", lambda: layer(x)), ("backward", lambda: y.backward(dy)):
            said = rf"{which} pass .* 21 tokens needs [\d,]+ bytes\. Lower the batch size"
            with pytest.raises(torch.OutOfMemoryError, match=f"{said}.*(CUDA out of|can't allocate) memory"):
                call()
    assert torch.equal(layer(x), y)


def test_sizes_beyond_the_limits_are_refused(device, batch):
    for shape in (2**31, 1, 16), (1, 2**22, 16):
        with pytest.raises(ValueError, match="at most"):
            make_layer(device)(batch[0][:1, :1].expand(shape))
    with pytest.raises(ValueError, match=r"hidden_size: .* at most"):
        DeepSpeedTransformerLayer(make_config(hidden_size=2**20))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_data_on_another_gpu_than_the_current_one(device, batch):
    layer, params = make_layer(device), ones(device)
    expected, other = step(layer, *batch), int(not device.index)
    with torch.cuda.device(other):
        assert_tensors_close(step(layer, *batch), expected, 0)
        FusedAdam(params, lr=0.1).step()
        assert torch.cuda.current_device() == other
    assert_all(params, 0.9)
