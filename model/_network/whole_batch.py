"""A loss that gathers, on the outputs of all of a batch's parts.

Its memory lies beside the passes' workspace, since it must outlive them.
"""

import functools
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from rawkernels._dtypes import wide
from rawkernels._records import Array

from .._core.planner import BYTE, Buffer, Plan
from .batch import Shape
from .frame import Input, Upload
from .network import Network


class WholeBatchPlan:
    def __init__(self, network: Network, shape: Shape) -> None:
        assert network.loss is not None
        self.network, self.loss = network, network.loss
        params, width = network.params, network.architecture.head.widths[-1]
        dtype = wide(params.dtype)
        self.upload = Upload([Input("loss_weight", (1,), dtype), *self.loss.inputs(shape, params.dtype)])
        buffers = [
            Buffer("inputs", (self.upload.size,), BYTE),
            Buffer("outputs", (shape.rows, width), dtype),
            Buffer("loss", (1,), dtype),
        ]
        self.memory = Plan(buffers + self.loss.buffers(params.backend, shape, width, params.dtype))


class WholeBatch:
    """`score` writes the buffer `loss`, and replaces `outputs` by their scaled gradient."""

    def __init__(self, plan: WholeBatchPlan, views: Mapping[str, Array]) -> None:
        params = plan.network.params
        self._plan, self._backend = plan, params.backend
        self.buffers = {**views, **plan.upload.on_device(self._backend, views["inputs"])}
        self.outputs = views["outputs"]
        self.score = self._backend.record(
            functools.partial(plan.loss.queue, self._backend, self.buffers, self.outputs, params.loss_scale)
        )

    def upload(self, targets: NDArray[Any], weight: float) -> None:
        memory, inputs = self._plan.upload.on_host()
        inputs["loss_weight"][0] = weight
        self._plan.loss.write(inputs, targets)
        self._backend.upload(memory, self.buffers["inputs"])
