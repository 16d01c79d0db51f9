"""DeepSpeed's transformer layer, with its arguments, parameter names and state dict."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from rawkernels._checks import as_flag, as_integer, as_number, check_shape

from .._adapters.binding import block_slots, block_text
from .._layers.config import LayerConfig, block_of, initial_distribution, parameter_shapes
from ._operator import compute_dtype, flatten_weights, run_layers, tune_layers
from ._tensors import check_strided

#: What `initial_weights` and `initial_biases` hold after Q, K and V.
_GIVEN_WEIGHTS = "attn_ow", "attn_nw", "inter_w", "output_w", "norm_w"
_GIVEN_BIASES = "attn_ob", "attn_nb", "inter_b", "output_b", "norm_b"
#: What `grads` calls each parameter. Of the first two it gets only the last third.
_LABELS = "V_W", "V_B", "O_W", "O_B", "N2_W", "N2_B", "int_W", "int_B", "out_W", "out_B", "norm_W", "norm_B"


@dataclass(eq=False)
class DeepSpeedTransformerConfig:
    """DeepSpeed's options, and `bf16`. Attributes may be set later: the layer checks them.

    `batch_size`, `seed` and `training` have no effect. Any batch works, dropout follows
    `torch.manual_seed`, and the mode follows `train()` and `eval()`.
    """

    batch_size: int = -1
    hidden_size: int = -1
    intermediate_size: int = -1  # 4 · hidden_size unless above 0
    heads: int = -1
    attn_dropout_ratio: float = -1
    hidden_dropout_ratio: float = -1
    num_hidden_layers: int = -1
    initializer_range: float = -1
    layer_norm_eps: float = 1e-12
    local_rank: int = -1
    seed: int = -1
    fp16: bool = False
    pre_layer_norm: bool = True
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    adjust_init_range: bool = True
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    return_tuple: bool = False
    training: bool = True
    bf16: bool = False
    test_gemm: bool = False  # tune the products for the first batch's shape

    @classmethod
    def from_dict(cls, json_object: Mapping[str, Any]) -> Self:
        config = cls()
        vars(config).update(json_object)
        return config

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        """The file may be in UTF-8 or UTF-16."""
        return cls.from_dict(json.loads(Path(json_file).read_bytes()))


def _layer_config(config: DeepSpeedTransformerConfig) -> LayerConfig:
    hidden, heads = as_integer("hidden_size", config.hidden_size, 1), as_integer("heads", config.heads, 1)
    if hidden % heads:
        raise ValueError(f"heads: got {heads}, expected a divisor of hidden_size, which is {hidden}")
    if as_flag("fp16", config.fp16) and as_flag("bf16", config.bf16):
        raise ValueError("bf16: got True together with fp16, expected at most one of them")
    flags = "pre_layer_norm", "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"
    sized = LayerConfig(
        hidden,
        heads,
        max(0, as_integer("intermediate_size", config.intermediate_size)),
        as_number("attn_dropout_ratio", config.attn_dropout_ratio, 0, below=1),
        as_number("hidden_dropout_ratio", config.hidden_dropout_ratio, 0, below=1),
        config.layer_norm_eps,
        stochastic_mode=config.stochastic_mode,
    )
    return replace(sized, **{flag: getattr(config, flag) for flag in flags})


def _given_parameters(
    name: str, tensors: Sequence[Tensor] | None, names: Sequence[str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, nn.Parameter]:
    """Q, K and V are joined into the first of `names`. The others are shared with their owner."""
    if tensors is None or len(tensors) != 8:
        got = "None" if tensors is None else f"{len(tensors)} tensors"
        raise ValueError(
            f"{name}: got {got}, expected 8 tensors in each of initial_weights and initial_biases"
        )
    rows, *rest = shapes[names[0]]
    for i, shape in enumerate([(rows // 3, *rest)] * 3 + [shapes[other] for other in names[1:]]):
        check_strided(f"{name}[{i}]", tensors[i])
        check_shape(f"{name}[{i}]", tensors[i], shape)
    joined = [torch.cat(list(tensors[:3])).detach(), *tensors[3:]]
    parameters = (t if isinstance(t, nn.Parameter) else nn.Parameter(t.detach()) for t in joined)
    return dict(zip(names, parameters, strict=True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_mask() -> bool:
    """The compiler runs it while tracing. From its one place, Python shows it once for all layers."""
    warnings.warn("attention_mask requires a gradient, but gets none, as in DeepSpeed", stacklevel=1)
    return True


class DeepSpeedTransformerLayer(nn.Module):
    """One fused transformer layer.

    `initial_weights` and `initial_biases` each hold Q, K, V, the attention output, its norm, the
    intermediate layer, the output layer and the last norm.
    """

    layer_id = 0  # how many have been made
    _warned_of_mask = False

    def __init__(
        self,
        config: DeepSpeedTransformerConfig,
        initial_weights: Sequence[Tensor] | None = None,
        initial_biases: Sequence[Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self._layer = _layer_config(config)
        self._layer_text = block_text(block_of(self._layer))
        self._shapes = parameter_shapes(self._layer)
        self._cast_to = torch.float16 if config.fp16 else torch.bfloat16 if config.bf16 else None
        self._must_tune = as_flag("test_gemm", config.test_gemm)
        if initial_weights is None and initial_biases is None:
            for name, shape in self._shapes.items():
                self.register_parameter(name, nn.Parameter(torch.empty(shape)))
            self.init_transformer_weights(config.adjust_init_range)
        else:
            given = _given_parameters(
                "initial_weights", initial_weights, ("attn_qkvw", *_GIVEN_WEIGHTS), self._shapes
            )
            given |= _given_parameters(
                "initial_biases", initial_biases, ("attn_qkvb", *_GIVEN_BIASES), self._shapes
            )
            for name in self._shapes:
                self.register_parameter(name, given[name])
        if as_integer("local_rank", config.local_rank) >= 0 and torch.cuda.is_available():
            torch.cuda.set_device(int(config.local_rank))
        vars(config)["layer_id"] = DeepSpeedTransformerLayer.layer_id
        DeepSpeedTransformerLayer.layer_id += 1

    def init_transformer_weights(self, adjust_init_range: bool = False) -> None:
        """Draw the weights again. With `adjust_init_range`, two shrink by √(2 · num_hidden_layers)."""
        deviation = as_number("initializer_range", self.config.initializer_range, 0)
        depth = (
            max(0, as_integer("num_hidden_layers", self.config.num_hidden_layers)) if adjust_init_range else 0
        )
        for name in self._shapes:
            mean, spread = initial_distribution(name, deviation, depth)
            if spread:
                nn.init.normal_(getattr(self, name), mean, spread)
            else:
                nn.init.constant_(getattr(self, name), mean)

    def extra_repr(self) -> str:
        layer = self._layer
        return (
            f"hidden_size={layer.hidden_size}, heads={layer.num_heads},"
            f" intermediate_size={layer.intermediate_size}, pre_layer_norm={layer.pre_layer_norm}"
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        head_mask: Any = None,
        layer_head_mask: Any = None,
        encoder_hidden_states: Any = None,
        encoder_attention_mask: Any = None,
        past_key_value: Any = None,
        output_attentions: bool = False,
        grads: list[list[Any]] | None = None,
    ) -> Tensor | tuple[Tensor]:
        """[batch, sequence, hidden] to the same. Backward appends [gradient, label] pairs to `grads`."""
        _refuse_unsupported(
            head_mask=head_mask,
            layer_head_mask=layer_head_mask,
            encoder_hidden_states=encoder_hidden_states,
            past_key_value=past_key_value,
            output_attentions=output_attentions or None,
        )
        check_strided("hidden_states", hidden_states)
        if attention_mask is not None:
            check_strided("attention_mask", attention_mask)
            if attention_mask.requires_grad and torch.is_grad_enabled():
                self._warned_of_mask = self._warned_of_mask or _warn_of_mask()
                attention_mask = attention_mask.detach()
        parameters, dtype = self._checked_parameters(), compute_dtype(hidden_states)
        own = parameters[0].dtype
        if not hidden_states.is_floating_point() or dtype not in (
            own,
            self._cast_to,
            compute_dtype(parameters[0]),
        ):
            raise TypeError(
                f"hidden_states: got dtype {hidden_states.dtype}, expected {own} like the weights"
            )
        weights = flatten_weights([[parameter] for parameter in parameters], dtype)
        if grads is not None and weights.requires_grad:
            weights.register_hook(lambda flat: grads.extend(self._labelled(flat)))  # type: ignore[no-untyped-call]
        if self._must_tune and not torch.compiler.is_compiling():
            tune_layers(hidden_states.to(dtype), weights, self._layer_text)
            self._must_tune = False
        dropout = self.training and self._layer.attn_dropout + self._layer.hidden_dropout > 0
        y = run_layers(hidden_states.to(dtype), weights, self._layer_text, dropout, attention_mask)
        return (y,) if self.config.return_tuple else y

    def _checked_parameters(self) -> list[Tensor]:
        """They are joined into one flat tensor, in which a wrong shape could go unseen."""
        parameters = [getattr(self, name) for name in self._shapes]
        for parameter, (name, shape) in zip(parameters, self._shapes.items(), strict=True):
            if parameter.shape != shape:
                check_shape(name, parameter, shape)
        return parameters

    def _labelled(self, flat: Tensor) -> list[list[Any]]:
        pairs = []
        slots, _ = block_slots(block_of(self._layer))
        for label, slot in zip(_LABELS, slots.values(), strict=True):
            gradient = flat[slot.offset : slot.offset + slot.size].view(slot.shape)
            pairs.append([(gradient.chunk(3)[2] if label.startswith("V_") else gradient).clone(), label])
        return pairs


def _refuse_unsupported(**arguments: Any) -> None:
    """DeepSpeed ignores these. A value that ought to change the result is refused instead."""
    for name, value in arguments.items():
        if name.endswith("head_mask") and isinstance(value, (list, tuple)):
            harmless = all(item is None for item in value)
        elif name.endswith("head_mask") and isinstance(value, Tensor):
            harmless = not value.requires_grad and bool((value == 1).all())
        else:
            harmless = value is None
        if not harmless:
            raise ValueError(f"{name}: got a value, expected none: the fused layer does not support it")
