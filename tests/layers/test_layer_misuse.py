"""Calls out of order, arrays that overlap or move, threads, sizes and copies: right, or clearly refused."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.closeness import assert_all_same_bits, assert_same_bits
from support.hardships import at_most, both_copies, together
from support.layer_steps import CONFIG, DY, X, host, step
from support.packages import needs

from rawkernels.model import Adam, Encoder, LayerConfig, TransformerLayer


def new_layer(backend, config=CONFIG, dtype="float32"):
    return TransformerLayer(config, backend, dtype, initializer_range=0.3)


@pytest.fixture
def layer(backend):
    return new_layer(backend)


def test_backward_needs_its_own_training_forward(layer):
    def refused():
        with pytest.raises(RuntimeError, match="forward pass in training mode"):
            layer.backward(DY)

    refused()
    layer.forward(X)
    with pytest.raises(ValueError, match=r"dy: got shape \[2, 5, 8\], expected \[3, 5, 8\]"):
        layer.backward(DY[:2])
    layer.backward(DY)
    refused()
    layer.forward(X)
    layer.eval().forward(X)
    refused()


def test_backward_needs_the_weights_that_forward_had(layer):
    for change in Adam(layer.params).step, lambda: layer.load_state_dict(layer.state_dict()):
        layer.forward(X)
        change()
        with pytest.raises(RuntimeError, match="the weights have changed"):
            layer.backward(DY)


def test_a_tensor_whose_memory_goes_before_backward(layer, device):
    x = torch.tensor(X, device=device)
    layer.forward(x)
    x.resize_(1000, 5, 8)
    with pytest.raises(RuntimeError, match="x has been resized or given other memory"):
        layer.backward(DY)


@pytest.mark.parametrize("owner", ["params", "grads"])
def test_out_may_not_be_part_of_the_model(layer, owner):
    before, out = layer.state_dict(), getattr(layer, owner)["inter_w"][2:17].reshape(X.shape)
    with pytest.raises(ValueError, match="out: got a view of this model's params or grads"):
        layer.forward(X, out=out)
    layer.forward(X)
    with pytest.raises(ValueError, match="out: got a view of this model's params or grads"):
        layer.backward(DY, out=out)
    assert_all_same_bits(layer.state_dict(), before)


@pytest.mark.parametrize("role", ["x", "dy"])
def test_an_input_may_be_a_gradient_that_backward_overwrites(layer, role):
    expected, view = step(layer), layer.grads["output_w"].reshape(-1)[: X.size].reshape(X.shape)
    layer.backend.upload({"x": X, "dy": DY}[role], view)
    assert_all_same_bits(step(layer, **{role: view}), expected)


def test_out_may_overlap_a_part_of_an_input(layer):
    x, dy = (layer.backend.asarray(np.concatenate([a, a[:1]])) for a in (X, DY))
    assert_all_same_bits(step(layer, x[:3], dy[:3], x[1:], dy[1:]), step(layer))


def misaligned(backend):
    if backend.name == "cuda":
        return backend.view(backend.zeros(X.nbytes + 4, "uint8"), 1, X.shape, X.dtype)
    return np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)


def overlapping_rows(backend):
    tricks = needs("cupy" if backend.name == "cuda" else "numpy").lib.stride_tricks
    return tricks.as_strided(backend.asarray(X.copy()), X.shape, (80, 16, 4))


def read_only(backend):
    if backend.name == "cuda":  # CuPy has no such arrays
        jax = needs("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("This JAX was built without CUDA")
        return jax.numpy.zeros(X.shape)
    array = backend.zeros(X.shape)
    setattr(array.flags, "writable" if backend.name == "sycl" else "writeable", False)
    return array


@pytest.mark.parametrize(
    ("make", "message"),
    [(misaligned, "misaligned"), (overlapping_rows, "broadcast"), (read_only, "read-only")],
)
def test_an_out_that_cannot_be_written(layer, make, message, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with pytest.raises(ValueError, match=f"out: got a {message}"):
        layer.forward(X, out=make(layer.backend))


def test_host_inputs_that_are_misaligned_or_of_the_other_byte_order(layer):
    records = np.zeros(X.shape, [("tag", "u1"), ("x", "f4")])
    records["x"], mask = X, np.array([[1, 0, 256, 1, 0]])
    assert_all_same_bits(
        step(layer, records["x"], DY.astype(">f4"), mask=mask.astype(">i4")), step(layer, mask=mask)
    )


def test_arrays_of_another_back_end(backend):
    if backend.name == "numpy":
        pytest.skip("Every back end takes the host's arrays")
    layer, there = new_layer("numpy"), backend.zeros(X.shape)
    for arguments in {"x": there}, {"mask": backend.zeros((3, 5), "bool")}, {"out": there}:
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(arguments))}: got an array on"):
            layer.forward(**{"x": X} | arguments)
    with pytest.raises(ValueError, match=r"grads\['norm_b'\]: got an array on"):
        Adam(layer.params).step({"norm_b": backend.zeros(8)})


@pytest.mark.parametrize("name", ["config", "dtype", "backend", "params", "num_layers"])
def test_what_the_memory_was_laid_out_for_stays(layer, name):
    with pytest.raises(AttributeError, match=f"{name}: cannot be changed"):
        setattr(layer, name, None)


# Threads

BATCHES = [np.random.default_rng(n).standard_normal((n, 7 * n, 8), np.float32) for n in (1, 2, 3)]


def test_threads_take_turns_on_one_layer(layer):
    def outputs(x):
        return lambda: [layer.backend.to_numpy(y) for y in [layer.forward(x) for _ in range(10)]]

    layer.eval()
    for x, results in zip(BATCHES, together(layer.backend, *map(outputs, BATCHES)), strict=True):
        for y in results:
            assert_same_bits("y", y, layer.backend.to_numpy(layer.forward(x)))


def test_threads_train_their_own_layers_on_one_back_end(backend):
    def train(x):
        layer = new_layer(backend, replace(CONFIG, attn_dropout=0.1))
        optimizer = Adam(layer.params, max_grad_norm=1.0)
        for _ in range(4):
            layer.backward(layer.forward(x))
            optimizer.step()
        return layer.state_dict()

    for x, state in zip(BATCHES, together(backend, *(lambda x=x: train(x) for x in BATCHES)), strict=True):
        assert_all_same_bits(state, train(x))


def test_a_new_thread_is_not_taken_for_one_that_has_ended(layer):
    backend, expected = layer.backend, step(layer)
    together(backend, lambda: layer.forward(DY))
    layer.forward(X)
    (dx,) = together(backend, lambda: backend.to_numpy(layer.backward(DY)))
    assert_same_bits("dx", dx, expected["dx"])


def test_backward_may_run_on_another_thread_but_not_on_another_threads_pass(layer):
    backend, expected = layer.backend, step(layer)
    layer.forward(X)
    (dx,) = together(backend, lambda: backend.to_numpy(layer.backward(DY)))
    assert_same_bits("dx", dx, expected["dx"])
    layer.forward(X)
    together(backend, lambda: layer.forward(DY))
    with pytest.raises(RuntimeError, match="another thread has used this model"):
        layer.backward(DY)
    assert_all_same_bits(step(layer), expected)


@pytest.mark.gpu
def test_a_side_stream_of_pytorch_waits_for_out(backend, device):
    import cupy

    layer = new_layer(backend).eval()
    expected = backend.to_numpy(layer.forward(X))
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as ours:
        x, out = torch.tensor(X, device=device), torch.zeros(X.shape, device=device)
        with torch.cuda.stream(torch.cuda.ExternalStream(ours.ptr)):
            torch.cuda._sleep(200_000_000)
        layer.forward(x, out=out)
        assert_same_bits("out", out.cpu().numpy(), expected)


# Sizes


def test_running_out_of_memory(layer):
    expected, large = step(layer), np.zeros((64, 64, 8), np.float32)
    figures = r"Could not allocate [\d,]+ bytes.*\. "
    for limit, advice in (large.nbytes, "workspace.*gelu_checkpoint"), (large.nbytes - 1, "a result; lower"):
        with at_most(layer.backend, limit), pytest.raises(MemoryError, match=f"{figures}.*{advice}"):
            layer.forward(large)
    assert layer.passes == 1
    layer.forward(X)
    strided = layer.backend.zeros((3, 5, 16))[:, :, ::2]
    with at_most(layer.backend, 0), pytest.raises(MemoryError, match=figures):
        layer.backward(DY, out=strided)
    assert_same_bits("dx", layer.backend.to_numpy(layer.backward(DY)), expected["dx"])
    assert_all_same_bits(step(layer), expected)


def test_a_model_or_optimizer_that_does_not_fit(layer):
    with at_most(layer.backend, 1000):
        with pytest.raises(MemoryError, match="gradients need 15,360 bytes in all; choose a smaller"):
            new_layer(layer.backend)
        with pytest.raises(MemoryError, match="moments need 10,240 bytes in all"):
            Adam(layer.params)


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((2**20, 2**20), None, "1,099,511,627,776 tokens, expected at most 67,108,864"),
        ((2**40, 0), None, "sequences, expected at most 16,777,216"),
        ((1, 2**21 + 1), None, "a sequence of 2,097,153 tokens, expected at most 2,097,152"),
        ((2**21,), [2**21] + [0] * 2**15, "32,769 sequences of up to 2,097,152 tokens for 2 heads"),
    ],
    ids=["tokens", "sequences", "length", "tiles"],
)
def test_a_batch_beyond_the_limits_is_refused_before_anything_is_allocated(layer, shape, lengths, message):
    with at_most(layer.backend, 0), pytest.raises(ValueError, match=f"x: got .*{message}"):
        layer.forward(np.broadcast_to(np.float32(0), (*shape, 8)), lengths=lengths)


def test_a_model_beyond_the_limits():
    for name, most in ("hidden_size", 2**15), ("intermediate_size", 2**18):
        LayerConfig(num_heads=1, **{name: most})
        with pytest.raises(ValueError, match=f"{name}: got {most + 1}, expected at most {most}"):
            LayerConfig(num_heads=1, **{name: most + 1})
    with pytest.raises(ValueError, match="num_layers: got 1025, expected at most 1024"):
        Encoder(CONFIG, 1025, "numpy")


# Copies


@both_copies
def test_a_copy_goes_on_alone_with_the_same_bits(backend, dtype, duplicate):
    layer, x, dy = (
        new_layer(backend, LayerConfig(16, 2), dtype),
        *(np.tile(a, 2).astype(dtype) for a in (X, DY)),
    )
    grads = step(layer, x, dy)
    twin = duplicate(layer)
    assert_all_same_bits(host(twin, twin.grads), {name: grads[name] for name in layer.grads})
    expected = step(layer, x, dy)
    Adam(layer.params).step()
    assert_all_same_bits(step(twin, x, dy), expected)


def test_a_shallow_copy_shares_the_weights_but_not_the_pass(layer):
    expected, twin = step(layer), copy.copy(layer)
    layer.forward(X)
    twin.forward(DY)
    assert twin.params is layer.params
    assert_same_bits("dx", layer.backend.to_numpy(layer.backward(DY)), expected["dx"])
