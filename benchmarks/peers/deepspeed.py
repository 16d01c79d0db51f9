"""DeepSpeed's fused layer, which it compiles on first use with nvcc."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from .. import inputs
from ..inputs import DROPOUT, Shape
from ..worker import Bench, Loop
from .tensors import device_of, expect_finite, loop, put, put_all, with_gradients


def _find_cuda_wheels(links: Path) -> None:
    """Let the compiler fall back on NVIDIA's wheels, since a slim toolkit lacks cuBLAS and cuRAND."""
    roots = [root for folder in sys.path if (root := Path(folder, "nvidia/cu13")).is_dir()]
    links.mkdir()
    for library in (path for root in roots for path in root.glob("lib/lib*.so.*")):
        link = links / f"{library.name.partition('.so')[0]}.so"  # the linker wants names without versions
        if not link.exists():
            link.symlink_to(library)
    for name, folders in (
        ("CPLUS_INCLUDE_PATH", [root / "include" for root in roots]),
        ("LIBRARY_PATH", [links]),
    ):
        os.environ[name] = os.pathsep.join(filter(None, [os.environ.get(name), *map(str, folders)]))


def layer_pass(
    bench: Bench, shape: Shape, library: ModuleType, dtype: str = "float16", dropout: float = DROPOUT
) -> Callable[[], dict[str, Tensor]]:
    """Forward and backward in eager PyTorch, for any `library` that has DeepSpeed's interface."""
    config = library.DeepSpeedTransformerConfig(
        batch_size=shape.batch,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        heads=shape.heads,
        attn_dropout_ratio=dropout,
        hidden_dropout_ratio=dropout,
        num_hidden_layers=1,
        initializer_range=0.02,
        layer_norm_eps=inputs.NORM_EPS,
        seed=1,
        fp16=dtype == "float16",
        pre_layer_norm=True,
    )
    module = library.DeepSpeedTransformerLayer(config).to(device_of(bench), getattr(torch, dtype))
    module.load_state_dict(put_all(bench, inputs.layer_weights(shape, "float16"), dtype, grad=False))
    x = put(bench, inputs.activations(shape, "float16", 0), dtype, grad=True)
    dy = put(bench, inputs.activations(shape, "float16", 1), dtype)
    # DeepSpeed fails without a mask, so it gets one that hides nothing.
    needs_mask = library.__name__.startswith("deepspeed")
    mask = x.new_zeros(shape.batch, 1, 1, shape.length) if needs_mask else None
    leaves = dict(module.named_parameters(), x=x)
    return lambda: with_gradients(module(x, mask), dy, leaves)


def layer(bench: Bench, shape: Shape) -> Loop:
    if not bench.smoke:
        _find_cuda_wheels(bench.scratch / "libraries")
        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    # DeepSpeed has no CPU form, so there the layer that copies its interface stands in.
    library = importlib.import_module(
        "rawkernels.model.torch" if bench.smoke else "deepspeed.ops.transformer"
    )
    step = layer_pass(bench, shape.scaled(bench.smoke), library)
    return loop(bench, step, lambda: expect_finite(bench, step()))
