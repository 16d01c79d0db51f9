"""DeepSpeed's FusedLamb."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rawkernels._checks import as_flag, as_number
from rawkernels._records import GRAD_SCALE, GRADIENT_STATE_SIZE, LOSS_SCALE, SKIP, Update

from .._optim.settings import checked_limits
from ._optimizer import FusedOptimizer
from ._tensors import as_array, in_order
from ._update_plan import Part, make_table


class FusedLamb(FusedOptimizer):
    """LAMB. `max_grad_norm` clips by the norm of all gradients, and skips a step where that is not finite.

    The options after `amsgrad`, which LAMB does not have, are those of `FusedAdam`.
    """

    _coefficients: Sequence[tuple[Part, Tensor]] = ()

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
        *,
        set_grad_none: bool = True,
        fp32_moments: bool = True,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise ValueError("amsgrad: got True, expected False, since LAMB has no such variant")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"eps_inside_sqrt": eps_inside_sqrt, "weight_decay": weight_decay}
        defaults |= {"max_grad_norm": max_grad_norm, "max_coeff": max_coeff, "min_coeff": min_coeff}
        super().__init__(params, defaults, set_grad_none, fp32_moments, master_weights)

    def _update(self, group: Mapping[str, Any]) -> Update:
        as_flag("eps_inside_sqrt", group["eps_inside_sqrt"])
        as_number("max_grad_norm", group["max_grad_norm"], 0)
        checked_limits(group["min_coeff"], group["max_coeff"])
        return super()._update(group)

    def _clipped(self, parts: Sequence[Part], update: Update, max_norm: float) -> dict[str, Any]:
        """The fields of an `Update` that clip, and unscale in GradScaler's place."""
        backend, device = parts[0].backend, parts[0].device
        if any(part.backend is not backend for part in parts):
            raise ValueError("max_grad_norm: got parameters on several devices or back ends, expected one")
        state = as_array(backend, torch.ones(GRADIENT_STATE_SIZE, dtype=torch.float32, device=device))
        with in_order(backend, device):
            table = parts[0].table() if len(parts) == 1 else make_table(parts)
            with backend.operations() as ops:
                if update.grad_scale is not None:
                    ops.copy(update.grad_scale, state[LOSS_SCALE : LOSS_SCALE + 1])
                ops.check_gradients(table, state, max_norm, None)
        return {"grad_scale": state[GRAD_SCALE : GRAD_SCALE + 1], "skip": state[SKIP : SKIP + 1]}

    def _launch(self, parts: Sequence[Part], updates: Sequence[Update]) -> None:
        norms = [float(self.param_groups[part.group]["max_grad_norm"]) for part in parts]
        clipping = {norm: self._clipped(parts, updates[0], norm) for norm in set(norms) if norm}
        self._coefficients = [
            (p, torch.ones(len(p.params), dtype=torch.float32, device=p.device)) for p in parts
        ]
        for (part, coefficients), update, norm in zip(self._coefficients, updates, norms, strict=True):
            group = self.param_groups[part.group]
            limits = checked_limits(group["min_coeff"], group["max_coeff"])
            with in_order(part.backend, part.device):
                table, out = part.table(), as_array(part.backend, coefficients)
                with part.backend.operations() as ops:
                    ops.lamb(
                        table,
                        update._replace(**clipping.get(norm, {})),
                        bool(group["eps_inside_sqrt"]),
                        limits,
                        out,
                    )

    @property
    def eps_mode(self) -> int:
        """DeepSpeed's attribute: 0 with `eps_inside_sqrt`, otherwise 1."""
        return int(not self.param_groups[0]["eps_inside_sqrt"])

    @property
    def lamb_coeffs(self) -> list[Tensor]:
        """DeepSpeed's attribute: `get_lamb_coeffs()` as tensors."""
        return [torch.tensor(ratio) for ratio in self.get_lamb_coeffs()]

    def get_lamb_coeffs(self) -> list[float]:
        """The last step's trust ratios, in the order of the parameters that had gradients."""
        ratios = {
            param: ratio
            for part, coefficients in self._coefficients
            for param, ratio in zip(part.params, coefficients.tolist(), strict=True)
        }
        return [ratios[param] for group in self.param_groups for param in group["params"] if param in ratios]
