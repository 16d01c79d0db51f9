import pytest
import torch

from rawkernels.model.torch import _transformers_encoder as encoder


@pytest.fixture
def calls(monkeypatch):
    """The shape of the input of each call of the operator by a patched model."""
    shapes, run_layers = [], encoder.run_layers
    monkeypatch.setattr(
        encoder, "run_layers", lambda x, *rest: shapes.append(x.shape) or run_layers(x, *rest)
    )
    return shapes


@pytest.fixture
def batch(device):
    """x, dy and a mask for the layer of `make_layer`."""
    x, dy = torch.randn(2, 3, 7, 16, device=device)
    return x, dy, torch.randn(3, 1, 1, 7, device=device)
