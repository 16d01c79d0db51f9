"""BERT from token ids to gradients, for one shape of batch, on views of the workspace.

    x        = D(LN(words + positions + types))
    y        = layers(x)
    picked   = the rows of y that are scored
    features = LN(gelu(dense(picked)))     masked LM, whose decoder is the word table
             = D(tanh(dense(picked)))      classification; RoBERTa drops `picked` too
    logits   = out(features), overwritten by their gradient

Every method only queues kernels, so any run of them can be recorded.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from rawkernels._dtypes import wide
from rawkernels._records import Activation, Array, Dropout, Norm

from .._api.weights import TABLES
from .._core.parameters import Parameters
from .._core.planner import BYTE, Buffer, Plan
from .._layers.config import activation_of
from .._layers.layer import SITES_PER_LAYER, Tokens
from .._layers.memory import layer_extent
from .._layers.stack import (
    EMBED,
    EMBED_BACKWARD,
    HEAD,
    LAYERS_BACKWARD,
    LAYERS_FORWARD,
    Stack,
    StackPlan,
    layer_prefixes,
    per_layer,
)
from .batch import Shape, sections
from .config import BertConfig, Head, layer_config

_EMBEDDINGS, _PICKED, _FEATURES = range(3)  # dropout sites, after those of the layers


class Network(NamedTuple):
    """What stays the same from pass to pass."""

    config: BertConfig
    head: Head
    params: Parameters

    @property
    def classes(self) -> int:
        return self.params.slots["head.out_b"].shape[0] if self.head else 0


class Stage(NamedTuple):
    """A part of backward, and the slice of the flat gradient that is final after it."""

    run: Callable[[], None]
    gradients: Array


def plan_pass(network: Network, shape: Shape) -> tuple[Plan, StackPlan]:
    config, params = network.config, network.params
    backend, dtype, layer = params.backend, params.dtype, layer_config(config)
    backward = shape.goal == "gradients"
    extent = layer_extent(layer, dtype, shape.tokens, shape.sequences, shape.max_length)
    stack = StackPlan(backend, layer, config.num_hidden_layers, extent, backward)
    per_token, per_row = (shape.tokens, config.hidden_size), (shape.rows, config.hidden_size)
    scratch = (backend.scratch_size(extent),)
    buffers = [
        *stack.buffers,
        Buffer("inputs", (sections(shape)[1],), np.dtype(np.int32), EMBED, EMBED_BACKWARD),
        Buffer("embed_scratch", scratch, BYTE, EMBED, EMBED),
        Buffer("x", per_token, dtype, EMBED, LAYERS_BACKWARD if backward else LAYERS_FORWARD),
        Buffer("y", per_token, dtype, LAYERS_FORWARD, HEAD),
    ]
    if shape.goal != "hidden":
        columns = params.slots["head.out_b"].padded_shape[0]
        head_extent = extent._replace(tokens=shape.rows, sequences=1, max_length=1, inner=columns)
        names = ["picked", "dense_in", "pre", "activated", "features"]
        names += ["d_features", "d_activated", "d_dense_in", "d_picked"] if backward else []
        buffers += [
            *(Buffer(name, per_row, dtype, HEAD, HEAD) for name in names),
            Buffer("head_scratch", (backend.scratch_size(head_extent),), BYTE, HEAD, HEAD),
            Buffer("head_stats", (shape.rows, 2), wide(dtype), HEAD, HEAD),
            Buffer("logits", (shape.rows, columns), dtype, HEAD, HEAD),
            Buffer("loss", (1,), wide(dtype), HEAD, EMBED_BACKWARD),
        ]
    if backward:
        buffers += [
            Buffer("embedded", per_token, dtype, EMBED, EMBED_BACKWARD),
            Buffer("embed_stats", (shape.tokens, 2), wide(dtype), EMBED, EMBED_BACKWARD),
            Buffer("dy", per_token, dtype, HEAD, LAYERS_BACKWARD),
            Buffer("dx", per_token, dtype, LAYERS_BACKWARD, EMBED_BACKWARD),
            Buffer("d_embedded", per_token, dtype, EMBED_BACKWARD, EMBED_BACKWARD),
            Buffer("embed_backward_scratch", scratch, BYTE, EMBED_BACKWARD, EMBED_BACKWARD),
        ]
    return Plan(buffers), stack


class BertPass:
    """`dropping` says whether dropout is on, and must be the same forward and backward."""

    def __init__(self, network: Network, shape: Shape, plan: StackPlan, views: Mapping[str, Array]) -> None:
        self.network, self.shape, self.buffers = network, shape, views
        self._config, self._params = config, params = network.config, network.params
        self._backend, self._mlm = params.backend, network.head == "mlm"
        prefixes = layer_prefixes(config.num_hidden_layers)
        self._stack = Stack(plan, views, per_layer(params.kernel_weights, plan.config, prefixes))
        self._layer_grads = per_layer(params.kernel_grads, plan.config, prefixes)
        self._decoder = TABLES[0] if self._mlm else "head.out_w"
        self._activation: Activation = "tanh"
        if self._mlm:
            self._activation = "gelu_erf" if config.is_roberta else activation_of(plan.config)

        places = sections(shape)[0]
        self.inputs = {name: views["inputs"][place] for name, place in places.items()}
        self._key = self._backend.view(self.inputs["key"], 0, (2,), np.dtype(np.uint32))
        self._weight = self._backend.view(self.inputs["weight"], 0, (1,), wide(params.dtype))

    def _tokens(self, dropping: bool) -> Tokens:
        return Tokens(self.inputs["offsets"], self.shape.max_length, None, self._key if dropping else None)

    def _dropout(self, site: int, dropping: bool) -> Dropout | None:
        config, probability = self._config, self._config.hidden_dropout_prob
        if site != _EMBEDDINGS:
            if self._mlm or (site == _PICKED and not config.is_roberta):
                return None
            probability = probability if config.classifier_dropout is None else config.classifier_dropout
        if not (dropping and probability):
            return None
        return Dropout(probability, self._key, SITES_PER_LAYER * config.num_hidden_layers + site)

    def _norm(self, part: str) -> Norm:
        weights = self._params.kernel_weights
        return Norm(weights[f"{part}.norm_w"], weights[f"{part}.norm_b"], self._config.layer_norm_eps)

    def _head_inputs(self, dropping: bool) -> tuple[Array, Array]:
        """What the head's two products read, which depends on whether a step before them ran."""
        dense_in = "dense_in" if self._dropout(_PICKED, dropping) else "picked"
        features = "features" if self._mlm or self._dropout(_FEATURES, dropping) else "activated"
        return self.buffers[dense_in], self.buffers[features]

    def forward(self, dropping: bool) -> None:
        """As far as the shape's goal."""
        b, w = self.buffers, self._params.kernel_weights
        with self._backend.operations(b["embed_scratch"]) as ops:
            ops.embed(
                self.inputs["ids"].reshape(3, self.shape.tokens),
                (w[TABLES[0]], w[TABLES[1]], w[TABLES[2]]),
                self._norm("embeddings"),
                self._dropout(_EMBEDDINGS, dropping),
                b.get("embedded"),
                b["x"],
                b.get("embed_stats"),
            )
        self._stack.forward(self._tokens(dropping), b["x"], b["y"])
        if self.shape.goal != "hidden":
            self._head_forward(dropping)

    def _head_forward(self, dropping: bool) -> None:
        b, w, goal = self.buffers, self._params.kernel_weights, self.shape.goal
        dense_in, features = self._head_inputs(dropping)
        with self._backend.operations(b["head_scratch"]) as ops:
            ops.take_rows(b["y"], self.inputs["rows"], b["picked"])
            if dropout := self._dropout(_PICKED, dropping):
                ops.add_norm(b["picked"], dropout=dropout, total=dense_in)
            ops.linear_activation(
                dense_in, w["head.dense_w"], w["head.dense_b"], self._activation, b["pre"], b["activated"]
            )
            if self._mlm:
                ops.add_norm(b["activated"], norm=self._norm("head"), out=features, stats=b["head_stats"])
            elif dropout := self._dropout(_FEATURES, dropping):
                ops.add_norm(b["activated"], dropout=dropout, total=features)
            ops.linear(features, w[self._decoder], w["head.out_b"], b["logits"])
            if goal != "logits":
                gradient = (b["logits"], self._params.loss_scale) if goal == "gradients" else (None, None)
                labels, classes = self.inputs["labels"], self.network.classes
                ops.cross_entropy(b["logits"], labels, classes, self._weight, b["loss"], *gradient)

    def backward_stages(self, dropping: bool, accumulate: bool) -> list[Stage]:
        """The head, the layers from last to first, and the embeddings. They overwrite what forward kept."""
        b, params, depths = self.buffers, self._params, range(self._config.num_hidden_layers)
        layer = (self._tokens(dropping), b["x"], b["dy"], b["dx"], self._layer_grads, accumulate)
        runs = [
            functools.partial(self._embed_backward, dropping, accumulate),
            *(functools.partial(self._stack.backward_layer, depth, *layer) for depth in depths),
            functools.partial(self._head_backward, dropping, accumulate),
        ]
        firsts = [
            TABLES[0],
            *(f"{prefix}attn_qkvw" for prefix in layer_prefixes(len(depths))),
            "head.dense_w",
        ]
        bounds = [*(params.slots[name].offset for name in firsts), params.flat_grad.size]
        return [Stage(run, params.flat_grad[bounds[i] : bounds[i + 1]]) for i, run in enumerate(runs)][::-1]

    def _head_backward(self, dropping: bool, accumulate: bool) -> None:
        b, w, g = self.buffers, self._params.kernel_weights, self._params.kernel_grads
        dense_in, features = self._head_inputs(dropping)
        with self._backend.operations(b["head_scratch"]) as ops:
            if not accumulate:  # the embeddings only add to theirs; a decoder overwrites the words'
                start = self._params.slots[TABLES[self._mlm]].offset
                ops.zero(self._params.flat_grad[start : self._params.slots["embeddings.norm_w"].offset])
            ops.column_sum(b["logits"], g["head.out_b"], accumulate)
            ops.linear_grad_weight(b["logits"], features, g[self._decoder], accumulate)
            ops.linear_grad_input(b["logits"], w[self._decoder], b["d_features"])

            d_activated = d_pre = b["d_activated"]
            if self._mlm:
                ops.add_norm_backward(
                    b["d_features"],
                    norm=self._norm("head"),
                    total=b["activated"],
                    stats=b["head_stats"],
                    dtotal=d_activated,
                    dgain=g["head.norm_w"],
                    dshift=g["head.norm_b"],
                    accumulate=accumulate,
                )
            elif dropout := self._dropout(_FEATURES, dropping):
                ops.add_norm_backward(b["d_features"], dropout=dropout, dx=d_activated)
            else:
                d_activated = b["d_features"]
            ops.activation_backward(
                d_activated, b["pre"], self._activation, d_pre, g["head.dense_b"], accumulate
            )
            ops.linear_grad_weight(d_pre, dense_in, g["head.dense_w"], accumulate)
            ops.linear_grad_input(d_pre, w["head.dense_w"], b["d_dense_in"])

            d_picked = b["d_dense_in"]
            if dropout := self._dropout(_PICKED, dropping):
                d_picked = b["d_picked"]
                ops.add_norm_backward(b["d_dense_in"], dropout=dropout, dx=d_picked)
            ops.take_rows(d_picked, self.inputs["row_of_token"], b["dy"])

    def _embed_backward(self, dropping: bool, accumulate: bool) -> None:
        b, g, tokens = self.buffers, self._params.kernel_grads, self.shape.tokens
        with self._backend.operations(b["embed_backward_scratch"]) as ops:
            ops.add_norm_backward(
                b["dx"],
                dropout=self._dropout(_EMBEDDINGS, dropping),
                dropout_last=True,
                norm=self._norm("embeddings"),
                total=b["embedded"],
                stats=b["embed_stats"],
                dtotal=b["d_embedded"],
                dgain=g["embeddings.norm_w"],
                dshift=g["embeddings.norm_b"],
                accumulate=accumulate,
            )
            ids, order = (self.inputs[name].reshape(3, tokens) for name in ("grad_ids", "order"))
            ops.embed_grad_tables(b["d_embedded"], ids, order, (g[TABLES[0]], g[TABLES[1]], g[TABLES[2]]))
