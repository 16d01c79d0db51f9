"""The operator under the rest of PyTorch."""

import functools

import pytest
import torch
from support.deepspeed_layers import make_layer, step
from support.torch_tensors import assert_tensors_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from rawkernels.model.torch._operator import flatten_weights


def seeded(*arguments, **options):
    torch.manual_seed(7)
    return step(*arguments, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(device, batch, packed):
    layer, (x, _, mask) = make_layer(device, 0.1), batch
    weights = flatten_weights([[p] for p in layer.parameters()], x.dtype).detach().requires_grad_()
    key, offsets = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([1, 2], [0, 5, 21]))
    x, mask, offsets = (x.flatten(0, 1), None, offsets) if packed else (x, mask, None)
    arguments = x.clone().requires_grad_(), weights, mask, offsets, key, layer._layer_text, 16 * packed, True
    assert set(torch.library.opcheck(torch.ops.rawkernels.layers.default, arguments).values()) == {"SUCCESS"}


def test_gradcheck_in_float64():
    layer, x = make_layer("cpu", hidden_size=4).double(), torch.randn(1, 3, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(layer, x.requires_grad_())


@torch._dynamo.config.patch(
    capture_dynamic_output_shape_ops=torch.__version__ < "2.11"
)  # later, `fullgraph` does
def test_compiled_whole_with_any_shape(device):
    torch.compiler.reset()
    layer, graphs = make_layer(device, 0.1), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, backend=counting)
    for size, length in [(3, 7), (2, 9), (4, 12), (5, 6)]:
        batch = (
            *torch.randn(2, size, length, 16, device=device).clone().unbind(),
            torch.rand(size, length, device=device) < 0.8,
        )
        assert_tensors_close(seeded(layer, *batch, call=compiled), seeded(layer, *batch), 0)
    assert len(graphs) == 2
    frozen = torch.compile(layer.requires_grad_(False).eval(), fullgraph=True, backend="eager")
    assert torch.equal(frozen(batch[0]), layer(batch[0]))


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_by_inductor_under_autocast(device, batch, dynamic):
    torch.compiler.reset()
    layer, (x, dy, mask) = make_layer(device), batch
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic)
    with torch.autocast(device.type, torch.bfloat16):
        assert_tensors_close(step(layer, x, dy, mask, call=compiled), step(layer, x, dy, mask), 1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(device, batch, reentrant):
    layer = make_layer(device, 0.5)
    checkpointed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_tensors_close(seeded(layer, *batch, call=checkpointed), seeded(layer, *batch), 1e-6)


def test_dropout_follows_the_seed_and_the_mode(device, batch):
    layer, x = make_layer(device, 0.5), batch[0]
    first, second = seeded(layer, *batch[:2])["y"], layer(x)
    torch.manual_seed(7)
    with torch.no_grad():
        assert torch.allclose(layer(x), first, atol=1e-5) and not torch.allclose(first, second)
    assert torch.equal(layer.eval()(x), layer(x))


def test_several_forwards_before_a_backward_and_accumulation(device, batch):
    layer, (x, dy, mask) = make_layer(device), batch
    first, second = step(layer, x, dy, mask), step(layer, dy[:2, :4], x[:2, :4])
    layer.zero_grad()
    loss = (layer(x, mask) * dy).sum() + (layer(dy[:2, :4]) * x[:2, :4]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    grads = {name: p.grad for name, p in layer.named_parameters()}
    assert_tensors_close(grads, {name: 2 * (first[name] + second[name]) for name in grads}, 1e-5)


@pytest.mark.parametrize("frozen", [slice(0, 5), slice(None)], ids=["some", "all"])
def test_frozen_parameters(device, batch, frozen):
    layer = make_layer(device)
    expected = step(layer, *batch)
    for name, parameter in list(layer.named_parameters())[frozen]:
        parameter.requires_grad_(False)
        del expected[name]
    assert_tensors_close({name: t for name, t in step(layer, *batch).items() if t is not None}, expected, 0)


def test_inference_keeps_nothing(device, batch):
    layer, kept = make_layer(device).requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda tensor: tensor):
        y = layer(batch[0])
    with torch.inference_mode():
        assert torch.equal(layer(batch[0]), y) and not kept


@pytest.mark.gpu
def test_on_a_side_stream(device, batch):
    layer, (x, dy, mask) = make_layer(device), batch
    expected, late, stream = step(layer, *batch), torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        actual = {name: tensor.clone() for name, tensor in step(layer, late.copy_(x), dy, mask).items()}
    stream.synchronize()
    assert_tensors_close(actual, expected, 0)


@pytest.mark.gpu
def test_in_a_cuda_graph_with_new_dropout_on_each_replay(device, batch):
    layer, stream, graph = make_layer(device, 0.1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = [seeded(layer, *batch), step(layer, *batch)]
    with torch.cuda.graph(graph, stream=stream):
        results = step(layer, *batch)
    torch.manual_seed(7)
    for eager in expected:
        graph.replay()
        assert_tensors_close(results, eager, 1e-6)


def test_a_dispatch_mode_sees_the_operators_and_gets_the_same_bits(device, batch):
    layer, seen = make_layer(device, 0.1), []

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(operator.name())
            return operator(*arguments, **options or {})

    with Listing():
        watched = seeded(layer, *batch)
    assert [name for name in seen if "rawkernels" in name] == [
        "rawkernels::layers",
        "rawkernels::layers_backward",
    ]
    assert_tensors_close(watched, seeded(layer, *batch), 0)


def test_the_output_may_be_changed_in_place(device, batch):
    layer = make_layer(device)
    in_place = step(layer, *batch, call=lambda *inputs: layer(*inputs).mul_(2))
    assert_tensors_close(in_place, step(layer, *batch, call=lambda *inputs: layer(*inputs) * 2), 0)
