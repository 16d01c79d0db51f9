"""An architecture with its weights and its loss: all that stays the same from pass to pass."""

import itertools

from rawkernels._checks import as_number

from .._core.parameters import Parameters
from .._layers.layer import written_once
from .._layers.stack import layer_prefixes
from .._layers.weights import Tensors
from .architecture import Architecture
from .batch import UNSCORED, Batch, Rows
from .losses import Loss


def _part_of(name: str) -> str:
    return name[: name.rindex(".") + 1]


class Network:
    """It holds for one set of frozen weights."""

    def __init__(self, architecture: Architecture, loss: Loss | None, params: Parameters) -> None:
        self.architecture, self.loss, self.params = architecture, loss, params
        self.tensors = Tensors(params.kernel_weights, params.kernel_grads)
        prefixes = layer_prefixes(len(architecture.blocks))
        self.layers = [self.tensors.block(*pair) for pair in zip(architecture.blocks, prefixes, strict=True)]
        self.written_once = list(itertools.chain(*map(written_once, architecture.blocks, self.layers)))

        # Each part's slice of the flat gradient. They lie there in this order.
        parts = ["embeddings.", *prefixes, *["final."] * bool(architecture.final_norm), "head."]
        starts = {_part_of(name): slot.offset for name, slot in reversed(params.slots.items())}
        bounds = itertools.pairwise(starts.get(part, params.flat_grad.size) for part in [*parts, "the end"])
        self.gradients = {
            part: params.flat_grad[slice(*pair)] for part, pair in zip(parts, bounds, strict=True)
        }

        # Backward stops at the lowest part that trains.
        trained = {_part_of(name) for name in params.slots.keys() - params.frozen}
        reached = list(itertools.dropwhile(lambda part: part not in trained, parts))
        self._trains, self.trains_embeddings = bool(reached), "embeddings." in reached
        self.trains_body = any(part != "head." for part in reached)
        self.trained_layers = sum(part.startswith("layers.") for part in reached)

    def check_trains(self, call: str) -> None:
        if not self._trains:
            raise RuntimeError(
                f"{call}: every weight is frozen, expected at least one to train; see unfreeze"
            )

    def scored_rows(self, batch: Batch, labels: object, loss_weight: object) -> Rows:
        """Of a head with a row for each token, only the rows that are scored are computed."""
        if self.loss is None:
            raise ValueError(
                "labels: got some for a model without a head, expected a head such as 'classify'"
            )
        head = self.architecture.head
        values, scored, terms = self.loss.read(self.params.backend, labels, head.leading_shape(batch))
        weight = 1 / (terms or 1) if loss_weight is None else as_number("loss_weight", loss_weight)
        if not head.readout.per_token:
            return Rows(head.readout.tokens(batch), values, weight)
        tokens = scored if batch.kept is None else batch.each_token()[scored]
        if tokens.min(initial=0) < 0:
            raise ValueError(f"labels: got one where attention_mask is 0, expected {UNSCORED} on padding")
        return Rows(tokens, values[scored], weight)
