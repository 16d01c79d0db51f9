"""A network from token ids to gradients, for one shape of batch, on views of the workspace.

    x = embeddings(ids);  y = layers(x), and any final norm;  outputs = head(y);  loss(outputs, targets)

But for `upload`, every method only queues kernels, so any run of them can be recorded.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels._dtypes import wide
from rawkernels._records import Array

from .._core.planner import BYTE, Buffer, Plan
from .._layers.context import SITES_PER_LAYER, Tokens
from .._layers.fp8 import model_scales
from .._layers.memory import Sizes
from .._layers.stack import (
    EMBED,
    EMBED_BACKWARD,
    HEAD,
    LAYERS_BACKWARD,
    LAYERS_FORWARD,
    Stack,
    StackPlan,
    layer_prefixes,
)
from .batch import Batch, Rows, Shape
from .frame import Frame, Input, Upload
from .network import Network
from .readouts import EACH_TOKEN


class Stage(NamedTuple):
    """A part of backward, and the slice of the flat gradient that is final after it."""

    run: Callable[[], None]
    gradients: Array


class PassPlan:
    """The inputs and the memory of a pass. Parts that backward does not reach keep nothing."""

    def __init__(self, network: Network, shape: Shape) -> None:
        self.network, self.shape = network, shape
        architecture, backend, dtype = network.architecture, network.params.backend, network.params.dtype
        embeddings, head = architecture.embeddings, architecture.head
        layers = network.trained_layers if shape.for_backward else 0
        to_body = network.trains_body and shape.for_backward
        to_embeddings = network.trains_embeddings and shape.for_backward
        self.readout = EACH_TOKEN if shape.goal == "hidden" else head.readout

        inputs = [Input("key", (2,), np.dtype(np.uint32)), Input("offsets", (shape.sequences + 1,))]
        inputs += architecture.positions.inputs(shape)
        inputs += embeddings.inputs(shape, dtype, to_embeddings) + self.readout.inputs(shape)
        if shape.scores:
            assert network.loss is not None
            inputs += [Input("loss_weight", (1,), wide(dtype)), *network.loss.inputs(shape, dtype)]
        if shape.fp8:
            inputs.append(Input("real_tokens", (1,)))
        self.upload = Upload(inputs)

        sizes = Sizes(shape.tokens, shape.sequences, shape.max_length, dtype)
        blocks = [block._replace(fp8=shape.fp8, fp8_copies=True) for block in architecture.blocks]
        self.stack = StackPlan(backend, blocks, sizes, layers)
        states = shape.tokens, head.hidden
        buffers = [
            Buffer("inputs", (self.upload.size,), BYTE, EMBED, EMBED_BACKWARD),
            *embeddings.buffers(backend, shape, dtype, to_embeddings),
            *architecture.positions.buffers(backend, shape, dtype, to_embeddings),
            Buffer("x", states, dtype, EMBED, LAYERS_FORWARD if self.stack.lowest else LAYERS_BACKWARD),
            *self.stack.buffers,
            Buffer("y", states, dtype, LAYERS_FORWARD, HEAD),
        ]
        if shape.goal != "hidden":
            buffers += head.buffers(backend, shape, dtype)
        if shape.scores and network.loss is not None:
            buffers.append(Buffer("loss", (1,), wide(dtype), HEAD, EMBED_BACKWARD))
            of_loss = network.loss.buffers(backend, shape, head.widths[-1], dtype)
            buffers += [buffer._replace(first=HEAD, last=HEAD) for buffer in of_loss]
        if architecture.final_norm:
            buffers += architecture.final_norm.buffers(backend, shape.tokens, dtype, to_body)
        if to_body:
            buffers.append(Buffer("dy", states, dtype, HEAD, LAYERS_BACKWARD))
        if to_embeddings:
            buffers.append(Buffer("dx", states, dtype, LAYERS_BACKWARD, EMBED_BACKWARD))
        self.memory = Plan(buffers)


class Pass:
    """`dropping` says whether dropout is on, and must be the same forward and backward."""

    def __init__(self, plan: PassPlan, views: Mapping[str, Array]) -> None:
        network, shape = plan.network, plan.shape
        self.network, self.shape, self._plan = network, shape, plan
        self._architecture, self._backend = network.architecture, network.params.backend
        self.buffers = b = {**views, **plan.upload.on_device(self._backend, views["inputs"])}
        self._stack = Stack(plan.stack, views, model_scales(network.params, b.get("real_tokens")))
        first_site = SITES_PER_LAYER * len(network.layers)
        self._frames = {
            dropping: Frame(
                network.params,
                network.tensors,
                b,
                self._architecture.positions.share(Tokens(b["offsets"], shape.max_length, None, key), b),
                first_site,
            )
            for dropping, key in ((False, None), (True, b["key"]))
        }

    def upload(self, batch: Batch, rows: Rows, key: NDArray[np.uint32]) -> None:
        shape, network = self.shape, self.network
        memory, inputs = self._plan.upload.on_host()
        inputs["key"][:] = key
        if shape.fp8:
            inputs["real_tokens"][0] = len(batch.ids)
        filling = len(batch.ids) + shape.max_length * np.arange(1, shape.sequences - batch.sequences + 1)
        inputs["offsets"][: batch.sequences + 1] = batch.offsets
        inputs["offsets"][batch.sequences + 1 :] = np.minimum(filling, shape.tokens)
        self._architecture.embeddings.write(inputs, batch, network.params.frozen)
        self._architecture.positions.write(inputs, batch)
        self._plan.readout.write(inputs, batch, rows)
        if network.loss is not None and rows.targets is not None:
            inputs["loss_weight"][0] = rows.weight
            network.loss.write(inputs, rows.targets)
        self._backend.upload(memory, self.buffers["inputs"])

    def round_weights(self) -> None:
        self._stack.round_weights(self.network.layers)

    def outputs(self, dropping: bool) -> Array:
        """The head's, with filler rows and padded columns. Backward finds their gradient here."""
        return self._architecture.head.outputs(self._frames[dropping])

    def forward(self, dropping: bool) -> None:
        """As far as the shape's goal."""
        network, frame, b = self.network, self._frames[dropping], self.buffers
        self._architecture.embeddings.forward(frame)
        self._architecture.positions.forward(frame)
        self._stack.forward(network.layers, frame.tokens, b["x"], b.get("final.total", b["y"]))
        if self._architecture.final_norm:
            self._architecture.final_norm.forward(frame)
        if self.shape.goal == "hidden":
            return
        with self._backend.operations(b["head.scratch"]) as ops:
            self._architecture.head.forward(ops, frame, b["y"])
        if network.loss is not None and self.shape.scores:
            loss_scale = network.params.loss_scale if self.shape.for_backward else None
            network.loss.queue(self._backend, b, self.outputs(dropping), loss_scale)

    def read_hidden(self, out: Array) -> None:
        """After `forward` to the hidden states, copy those at each place of `input_ids`."""
        with self._backend.operations() as ops:
            EACH_TOKEN.forward(ops, self._frames[False], self.buffers["y"], out)

    def backward_stages(self, dropping: bool, accumulate: bool) -> list[Stage]:
        """The head, the layers from the last down, and the embeddings. They overwrite what forward kept."""
        network, frame, b = self.network, self._frames[dropping], self.buffers
        embeddings, head = self._architecture.embeddings, self._architecture.head

        def through_head() -> None:
            with self._backend.operations(b["head.scratch"]) as ops:
                head.backward(ops, frame, b.get("dy"), accumulate)

        def through_embeddings() -> None:
            embeddings.backward(frame, accumulate, tied=head.scores is not None and head.scores.tied)
            self._architecture.positions.backward(frame, accumulate)

        stages = [Stage(through_head, network.gradients["head."])]
        if network.trains_body and (final_norm := self._architecture.final_norm):
            run = functools.partial(final_norm.backward, frame, accumulate)
            stages.append(Stage(run, network.gradients["final."]))
        layer = (
            network.layers,
            frame.tokens,
            b["x"],
            b.get("final.d_total", b.get("dy")),
            b.get("dx"),
            accumulate,
        )
        for depth, prefix in reversed(list(enumerate(layer_prefixes(len(network.layers))))):
            if depth >= self._plan.stack.lowest:
                run = functools.partial(self._stack.backward_layer, depth, *layer)
                stages.append(Stage(run, network.gradients[prefix]))
        if network.trains_embeddings:
            stages.append(Stage(through_embeddings, network.gradients["embeddings."]))
        return stages
