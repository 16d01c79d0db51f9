"""The sums may start before the block's last kernel ends, but never if that one could be writing them."""

import pytest
from support.dry_device import DryBackend, DryKernel

from rawkernels._dtypes import BFLOAT16
from rawkernels._records import Extent

ROWS, COLUMNS = 16384, 768


@pytest.mark.parametrize(
    ("last", "accumulate", "early"),
    [
        ("our product", False, True),
        ("our product", True, False),
        ("our product with a sum", False, False),
        ("our weight gradients", False, True),
        ("a library's product", False, False),
        ("another sum", False, False),
        ("a memset", False, False),
    ],
)
def test_when_they_start_early(last, accumulate, early, monkeypatch):
    backend, launches = DryBackend(90, monkeypatch), []
    monkeypatch.setattr(
        DryKernel, "launch", lambda kernel, grid, arguments, stream: launches.append(arguments)
    )
    x, out, pre = (backend.empty((ROWS, COLUMNS), BFLOAT16) for _ in range(3))
    weight, dweight = backend.empty((COLUMNS, COLUMNS), BFLOAT16), backend.empty((COLUMNS, COLUMNS))
    first, second = backend.empty(COLUMNS), backend.empty(COLUMNS)
    size = backend.scratch_size(Extent(ROWS, 32, 512, COLUMNS, 12, COLUMNS, BFLOAT16))

    with backend.operations(backend.empty(size, "uint8")) as ops:
        ops.column_sum(x, first, accumulate)
        ops.linear_grad_input(x, weight, out)
        if last == "our product with a sum":
            ops.linear_grad_activation(x, weight, pre, "gelu_erf", out, second, False)
        elif last == "our weight gradients":
            for _ in range(3):
                ops.linear_grad_weight(x, pre, backend.empty(dweight.shape), False)
        elif last == "a library's product":
            ops.linear_grad_weight(x, pre, dweight, False)
        elif last == "another sum":
            ops.column_sum(out, second, False)
        elif last == "a memset":
            ops.zero(pre)
    assert launches[-1][-1] is early
