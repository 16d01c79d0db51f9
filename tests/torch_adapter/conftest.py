import pytest
import torch


@pytest.fixture
def batch(device):
    """x, dy and a mask for the layer of `make_layer`."""
    x, dy = torch.randn(2, 3, 7, 16, device=device)
    return x, dy, torch.randn(3, 1, 1, 7, device=device)
