"""The norm after the last of a stack of pre-norm layers:  y = norm(final.total)"""

from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._dtypes import DType, wide
from rawkernels._records import Extent

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from .._layers.block import NormKind, norm_shapes
from .._layers.stack import HEAD, LAYERS_BACKWARD, LAYERS_FORWARD
from .frame import Frame

_STEM = "final.norm_"


class FinalNorm(NamedTuple):
    hidden: int
    eps: float
    kind: NormKind

    @property
    def shapes(self) -> Shapes:
        return norm_shapes(_STEM, self.hidden, self.kind)

    def buffers(self, backend: Backend, tokens: int, dtype: DType, trained: bool) -> list[Buffer]:
        states, extent = (tokens, self.hidden), Extent(tokens, 1, 1, self.hidden, 1, 1, dtype)
        buffers = [Buffer("final.total", states, dtype, LAYERS_FORWARD, HEAD)]
        if trained:
            buffers += [
                Buffer("final.stats", (tokens, 2), wide(dtype), HEAD, HEAD),
                Buffer("final.scratch", (backend.scratch_size(extent),), BYTE, HEAD, HEAD),
                Buffer("final.d_total", states, dtype, HEAD, LAYERS_BACKWARD),
            ]
        return buffers

    def forward(self, frame: Frame) -> None:
        b, norm = frame.buffers, frame.tensors.layer_norm(_STEM, self.eps, self.kind).norm
        with frame.params.backend.operations() as ops:
            ops.add_norm(b["final.total"], norm=norm, out=b["y"], stats=b.get("final.stats"))

    def backward(self, frame: Frame, accumulate: bool) -> None:
        b, norm = frame.buffers, frame.tensors.layer_norm(_STEM, self.eps, self.kind)
        with frame.params.backend.operations(b["final.scratch"]) as ops:
            kept = b["final.total"], b["final.stats"]
            norm.backward(ops, b["dy"], *kept, dtotal=b["final.d_total"], accumulate=accumulate)
