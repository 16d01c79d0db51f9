"""Between PyTorch's tensors and the NumPy arrays that the comparisons take."""

import numpy as np
import torch

from support.closeness import assert_close


def to_numpy(tensor):
    return tensor.detach().cpu().double().numpy()


def to_tensor(array, device, dtype=torch.float32):
    return torch.tensor(np.asarray(array, np.float64)).to(device, dtype)


def assert_tensors_close(actual, expected, tolerance, floor=0.0):
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_close(name, to_numpy(actual[name]), to_numpy(tensor), tolerance, floor)
