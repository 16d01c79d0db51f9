"""What the fused optimizers share: state, checkpoints, GradScaler and the order of a step."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rawkernels._checks import as_flag, as_number, check_shape
from rawkernels._records import Array, Update

from .._optim.settings import checked_update
from ._tensors import as_array, capturing, check_memory, check_strided, explain_lack_of_memory
from ._update_memory import NARROW, check_parameter
from ._update_plan import FIELDS, Member, Part, UpdatePlan


def _scalar(part: Part, value: Tensor | None) -> Array | None:
    if value is None:
        return None
    return as_array(part.backend, value.detach().to(part.device, torch.float32).reshape(1))


def _stored_steps(group: Mapping[str, Any], states: Sequence[Mapping[str, Any]]) -> list[float]:
    """Each parameter's count of updates, from any of three libraries' checkpoints.

    PyTorch counts for each parameter and Apex for the group. DeepSpeed's Adam has a plain integer for
    each, but advances only the last, so that all the others have had that many updates too.
    """
    given = [state.get("step", group.get("step")) for state in states]
    if any(step is None for step in given):
        raise ValueError(
            "state_dict: got a state without 'step', expected one from an Adam or LAMB optimizer"
        )
    steps = [float(step) for step in given]
    latest = max(steps, default=0)
    if all(type(step) is int for step in given) and "bias_correction" in group and "max_coeff" not in group:
        return [latest] * len(steps)
    return [
        step or latest * bool(state["exp_avg_sq"].any()) for step, state in zip(steps, states, strict=True)
    ]


class FusedOptimizer(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        defaults: dict[str, Any],
        set_grad_none: bool,
        fp32_moments: bool,
        master_weights: bool,
    ) -> None:
        self.set_grad_none = as_flag("set_grad_none", set_grad_none)
        self.fp32_moments = as_flag("fp32_moments", fp32_moments)
        self.master_weights = as_flag("master_weights", master_weights)
        self._plan: UpdatePlan | None = None
        self._planned_for: object = None
        self._stepping = threading.Lock()
        super().__init__(params, defaults)
        self._state_is_shared = False
        for group in self.param_groups:
            self._update(group)

    def __getstate__(self) -> dict[str, Any]:
        options = "set_grad_none", "fp32_moments", "master_weights"
        return super().__getstate__() | {name: getattr(self, name) for name in options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plan = self._planned_for = None
        self._state_is_shared = True
        vars(self).setdefault("_stepping", threading.Lock())

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler's question whether the step unscales and skips by itself, as PyTorch's fused ones do.

        A yes stops Lightning from clipping and hides overflows from Accelerate. So it is given only where
        GradScaler cannot do the work: it refuses float16 gradients, and cannot wait inside a CUDA graph.
        """
        grads = [param.grad for group in self.param_groups for param in group["params"]]
        grads = [grad for grad in grads if grad is not None]
        return any(grad.dtype == torch.float16 for grad in grads) or (
            bool(grads) and capturing(grads[0].device)
        )

    def _update(self, group: Mapping[str, Any]) -> Update:
        """A group's settings, checked. A learning rate on a device is left for the kernel to read."""
        lr, betas = group["lr"], group["betas"]
        if isinstance(lr, Tensor):
            if lr.numel() != 1:
                raise ValueError(f"lr: got a tensor of {lr.numel()} values, expected one")
            lr = lr.item() if lr.is_cpu else 1.0
        if isinstance(betas, list | tuple):
            betas = [beta.item() if isinstance(beta, Tensor) else beta for beta in betas]
        update = checked_update(betas, group["eps"], group["weight_decay"], group["bias_correction"])
        return update._replace(lr=as_number("lr", lr, 0), grad_factor=-1.0 if group.get("maximize") else 1.0)

    def _launch(self, parts: Sequence[Part], updates: Sequence[Update]) -> None:
        raise NotImplementedError

    # State

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Until somebody has asked for it, nobody can change it, and steps need not reread it."""
        if "state" not in vars(self):  # in a wrapper that inherits from us, and forwards what it lacks
            raise AttributeError("state")
        self._state_is_shared = True
        state: defaultdict[Tensor, Any] = vars(self)["state"]
        return state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        vars(self)["state"], self._plan, self._state_is_shared = state, None, True

    def _state_types(self, param: Tensor, group: Mapping[str, Any]) -> dict[str, torch.dtype]:
        narrow = param.dtype in NARROW
        moments = torch.float32 if narrow and self.fp32_moments else param.dtype
        types = {"step": torch.float32, "exp_avg": moments, "exp_avg_sq": moments}
        if group.get("amsgrad"):
            types["max_exp_avg_sq"] = moments
        if narrow and self.master_weights:
            types["master_param"] = torch.float32
        return types

    def _complete_state(
        self, name: str, param: Tensor, group: Mapping[str, Any], state: dict[str, Any]
    ) -> dict[str, Tensor]:
        """Create what `state` lacks, bring the rest to the parameter's device and our types, and list it."""
        types = self._state_types(param, group)
        for key, dtype in types.items():
            value, label = state.get(key), f"{key} of {name}"
            if key == "step" and not isinstance(value, Tensor):
                # As in DeepSpeed, a group's "step" is where its new parameters start counting.
                count = as_number(label, group.get("step", 0) if value is None else value, 0)
                value = torch.full((), count, dtype=dtype, device=param.device)
            elif value is None:
                value = param.detach() if key == "master_param" else torch.zeros_like(param, dtype=dtype)
            else:
                check_strided(label, value)
                if value.numel() != 1 if key == "step" else value.shape != param.shape:
                    check_shape(label, value, () if key == "step" else param.shape)
                check_memory(label, value)
            state[key] = value.to(param.device, dtype)
        return {key: state[key] for key in types}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from our checkpoint, or one of torch.optim.Adam or AdamW, Apex or DeepSpeed."""
        restored: dict[Tensor, dict[str, Any]] = {}

        # PyTorch would round the state to each parameter's type, so it travels around that step.
        def take_state(_: object, given: dict[str, Any]) -> dict[str, Any]:
            sizes = [
                [len(group["params"]) for group in groups]
                for groups in (given["param_groups"], self.param_groups)
            ]
            if sizes[0] != sizes[1]:
                raise ValueError(f"state_dict: got groups of {sizes[0]} parameters, expected {sizes[1]}")
            groups = []
            for own, saved in zip(self.param_groups, given["param_groups"], strict=True):
                groups.append({key: value for key, value in (own | saved).items() if key != "step"})
                self._update(groups[-1])
                found = [
                    (i, p)
                    for i, p in zip(saved["params"], own["params"], strict=True)
                    if given["state"].get(i)
                ]
                states = [given["state"][i] for i, _ in found]
                if not all({"exp_avg", "exp_avg_sq"} <= state.keys() for state in states):
                    raise ValueError(
                        "state_dict: got a state without both moments, expected Adam's or LAMB's"
                    )
                for (i, param), state, step in zip(found, states, _stored_steps(saved, states), strict=True):
                    copy = {
                        k: v.clone() if k in FIELDS and isinstance(v, Tensor) else v for k, v in state.items()
                    }
                    restored[param] = copy | {"step": step}
                    self._complete_state(f"parameter {i}", param, groups[-1], restored[param])
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)

    # A step

    def _members(self) -> list[Member]:
        found = [
            (f"param_groups[{i}]['params'][{k}]", i, param, param.grad)
            for i, group in enumerate(self.param_groups)
            for k, param in enumerate(group["params"])
            if param.grad is not None
        ]
        for name, _, param, grad in found:
            check_parameter(name, param, grad)
        members = []
        for name, i, param, grad in found:
            state = self._complete_state(name, param, self.param_groups[i], vars(self)["state"][param])
            if (master := state.get("master_param")) is not None:  # values that were set since then win
                master.copy_(master.where(master.to(param.dtype) == param, param.detach()))
            members.append(Member(name, i, param, grad, state))
        return members

    def _current_plan(self) -> tuple[UpdatePlan, list[Tensor]]:
        """The plan and its gradients."""
        groups, state = self.param_groups, vars(self)["state"]
        params = [*itertools.chain.from_iterable(group["params"] for group in groups)]
        shape = [(len(group["params"]), group.get("amsgrad")) for group in groups]
        plan, options = self._plan, (shape, self.fp32_moments, self.master_weights)
        if (
            plan is not None
            and options == self._planned_for
            and (not self._state_is_shared or plan.has_state(state))
            and (grads := plan.follow(params)) is not None
        ):
            return plan, grads
        self._plan, members = None, self._members()
        self._plan, self._planned_for = UpdatePlan(params, members, state), options
        return self._plan, [member.grad for member in members]

    def _state_size(self) -> int:
        return sum(
            dtype.itemsize * (1 if key == "step" else param.numel())
            for group in self.param_groups
            for param in group["params"]
            if param.grad is not None
            for key, dtype in self._state_types(param, group).items()
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            with self._stepping:
                self._step()
        except (RuntimeError, MemoryError) as error:
            explain_lack_of_memory(
                error,
                f"{type(self).__name__} needs {self._state_size():,} bytes for its state",
                "Lower the batch size or freeze parameters; for 16-bit ones, turn off master_weights"
                " or fp32_moments",
            )
            raise
        return loss

    def _step(self) -> None:
        settings = [self._update(group) for group in self.param_groups]
        plan, _held_gradients = self._current_plan()  # another thread may call zero_grad
        updates = []
        for part in plan.parts:
            lr = self.param_groups[part.group]["lr"]
            updates.append(
                settings[part.group]._replace(
                    lr_scale=_scalar(part, lr) if isinstance(lr, Tensor) and not lr.is_cpu else None,
                    grad_scale=_scalar(part, getattr(self, "grad_scale", None)),
                    skip=_scalar(part, getattr(self, "found_inf", None)),
                )
            )
        self._launch(plan.parts, updates)
        for part in plan.parts:
            for tensor, stand_in in part.written:
                tensor.copy_(stand_in)
            part.staged.clear()
            part.written.clear()
        torch.autograd.graph.increment_version(plan.params)
        plan.note_versions()
