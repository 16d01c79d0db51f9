"""Passes that are replayed or staged give what plain launches give."""

import functools

import pytest
import torch
from support.deepspeed_layers import make_layer, step
from support.torch_tensors import assert_tensors_close

from rawkernels.model._adapters.replay import Replays
from rawkernels.model.torch import _launch


class NeverReplays:
    def get(self, backend, key, make):
        return make()


class Recorder:
    def __init__(self):
        self.count = 0

    def record(self, work):
        self.count += 1
        return work


def repeat_addresses(monkeypatch):
    """Give scratch of one size the same memory each time, as PyTorch's CUDA allocator does."""
    empty, cached = torch.empty, functools.cache(torch.empty)

    def allocate(*size, **options):
        return (cached if options.get("dtype") == torch.uint8 else empty)(*size, **options)

    monkeypatch.setattr(torch, "empty", allocate)


@pytest.mark.parametrize("staged", [0, 2**26], ids=["in place", "staged"])
@pytest.mark.parametrize(("hidden", "kind"), [(18, torch.float32), (128, torch.float16)], ids=["odd", "even"])
def test_replays_see_new_inputs_weights_masks_and_dropout(backend, device, monkeypatch, staged, hidden, kind):
    def train():
        torch.manual_seed(0)
        layer, results = make_layer(device, 0.2, hidden_size=hidden, initializer_range=0.05).to(kind), {}
        for i in range(24):
            length = 9 + i % 2
            x, dy = torch.randn(2, 3, length, hidden, device=device, dtype=kind)
            mask = torch.randn(3, 1, 1, length, device=device) if i % 2 else None
            results |= {f"{name} {i}": tensor.cpu() for name, tensor in step(layer, x, dy, mask).items()}
            layer.inter_w.data.mul_(1.1)
        return results

    monkeypatch.setattr(_launch, "_REPLAYS", NeverReplays())
    monkeypatch.setitem(_launch.STAGED_BYTES, device.type, 0)
    expected, replays = train(), Replays()
    monkeypatch.setattr(_launch, "_REPLAYS", replays)
    monkeypatch.setitem(_launch.STAGED_BYTES, device.type, staged)
    if device.type == "cpu":
        repeat_addresses(monkeypatch)
    assert_tensors_close(train(), expected, 0)
    if device.type == "cpu" and not staged:
        pytest.skip("The results match, but the host's allocator need not repeat a tensor's address")
    assert replays._recorded


def test_work_is_recorded_once_when_it_comes_again():
    replays, backend, made, counts = Replays(), Recorder(), [], []
    for key in "abaaab":
        replays.get(backend, key, lambda key=key: made.append(key) or print)
        counts.append(backend.count)
    assert made == ["a", "b"] and counts == [0, 0, 1, 1, 1, 2]


def test_recordings_that_are_never_replayed_soon_become_rare():
    replays, backend = Replays(capacity=8), Recorder()
    for call in range(2000):
        replays.get(backend, call // 2, lambda: print)
    assert 8 <= backend.count <= 8 + 2000 / 64
    assert len(replays._recorded) <= 8 and len(replays._seen) <= 8
