"""Parameters whose updates can be worked out by hand."""

import numpy as np
import torch


def ones(device, count=1, dtype=torch.float32, shape=(2,)):
    """p = g = 1, so that each step takes lr off p."""
    params = [torch.nn.Parameter(torch.ones(shape, dtype=dtype, device=device)) for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def joined(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def assert_all(tensors, value):
    np.testing.assert_allclose(joined(tensors), value, rtol=1e-5)
