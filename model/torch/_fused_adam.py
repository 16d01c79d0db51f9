"""DeepSpeed's FusedAdam, with the options of PyTorch's and Apex's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rawkernels._adam import multi_tensor_adam
from rawkernels._checks import as_flag
from rawkernels._records import Update

from ._optimizer import FusedOptimizer
from ._tensors import in_order
from ._update_plan import Part


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with `adam_w_mode=False`, in one launch for each group.

    16-bit parameters get float32 moments unless `fp32_moments` is off, and with `master_weights` a
    float32 copy that takes the updates. Every step can be captured, whatever `capturable` says.
    """

    multi_tensor_adam = staticmethod(multi_tensor_adam)  # where DeepSpeed keeps its kernel

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
        capturable: bool = False,
        fp32_moments: bool = True,
        master_weights: bool = False,
    ) -> None:
        flags = {
            "adam_w_mode": adam_w_mode,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "capturable": capturable,
        }
        defaults: dict[str, Any] = {name: as_flag(name, value) for name, value in flags.items()}
        defaults |= {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults["weight_decay"] = weight_decay
        super().__init__(params, defaults, set_grad_none, fp32_moments, master_weights)

    @property
    def adam_w_mode(self) -> int:
        """DeepSpeed's attribute, 1 or 0. Here each group has the setting, and assigning sets them all."""
        return int(self.param_groups[0]["adam_w_mode"])

    @adam_w_mode.setter
    def adam_w_mode(self, value: int) -> None:
        for settings in (self.defaults, *self.param_groups):
            settings["adam_w_mode"] = as_flag("adam_w_mode", value)

    def _launch(self, parts: Sequence[Part], updates: Sequence[Update]) -> None:
        for part, update in zip(parts, updates, strict=True):
            with in_order(part.backend, part.device):
                table = part.table()
                with part.backend.operations() as ops:
                    ops.adam(table, update, bool(self.param_groups[part.group]["adam_w_mode"]))
