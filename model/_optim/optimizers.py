"""Adam and LAMB, with groups, a schedule, clipping and loss scaling. No step waits for the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels._callers_stream import callers_stream
from rawkernels._checks import as_choice, as_flag, as_integer, as_number
from rawkernels._dtypes import FLOAT16, FLOAT32
from rawkernels._operations import Operations
from rawkernels._records import (
    GRAD_NORM,
    GRAD_SCALE,
    LOSS_SCALE,
    SKIP,
    SKIPPED_STEPS,
    Array,
    LossScaling,
    Update,
)
from rawkernels._tables import Staging, blanks_size

from .._core.guards import exclusive, fixed
from .settings import GROUP_SETTINGS, Settings, checked_groups, checked_limits, checked_update
from .state import Arrays, Name, OptimizerState, ScaledParameters

INITIAL_LOSS_SCALE = 2.0**16


class Tables(NamedTuple):
    everything: Any
    groups: list[Any]
    names: list[list[Name]]
    blanks: list[Array | None]  # of each group, for tables that last


@fixed("params", "backend", "groups")
class Optimizer(ABC):
    """What `Adam` and `Lamb` share. `prepare` and `queue` are for `TrainStep`, and may change."""

    _OPTIONS: tuple[str, ...] = ("bias_correction", "max_grad_norm")
    _CONNECTED: tuple[str, ...] = "_state", "_turns", "_rates", "_uploaded_rates", "_own_tables", "_frozen"

    def __init__(
        self,
        params: Arrays,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        max_grad_norm: float | None = None,
        schedule: Callable[[int], float] | None = None,
        loss_scale: Literal["auto", "dynamic"] | float | None = "auto",
        skip_nonfinite: bool = False,
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        if schedule is not None and not callable(schedule):
            raise TypeError(f"schedule: got {schedule!r}, expected a Schedule or a function of the step")
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.bias_correction, self.max_grad_norm, self.schedule = bias_correction, max_grad_norm, schedule
        self.steps = 0  # calls of `step`, skipped ones included
        self.params = params
        self._state = OptimizerState(params)
        self.backend = self._state.backend
        self.groups = checked_groups(groups, self._state.params)
        self._members = [list(group["params"]) for group in self.groups]

        if isinstance(loss_scale, str) and as_choice("loss_scale", loss_scale, ("auto", "dynamic")) == "auto":
            needed = isinstance(params, ScaledParameters) and params.dtype == FLOAT16
            loss_scale = "dynamic" if needed else None
        self._scaling = LossScaling() if loss_scale == "dynamic" else None
        scale = INITIAL_LOSS_SCALE if self._scaling else 1.0 if loss_scale is None else loss_scale
        self._first_scale = as_number("loss_scale", scale, above=0)
        self._always_measures = as_flag("skip_nonfinite", skip_nonfinite) or loss_scale is not None
        self._checked = self._given(), self._settings(), self._base_rates()

        self._connect()
        with self._turns:
            self._state.start_scale(self._first_scale)

    def _connect(self) -> None:
        """Make all that holds addresses, for `_state`."""
        self._turns = self._state.turns
        self._rates = self.backend.zeros(len(self.groups), FLOAT32)
        self._uploaded_rates: list[float] = []
        self._make_own_tables()

    def _make_own_tables(self) -> None:
        model = self._state.model
        self._frozen = frozenset() if model is None else model.frozen
        self._own_tables = (
            None if model is None else self._tables(model.grads, Staging(self.backend), own=True)
        )

    def __getstate__(self) -> tuple[dict[str, Any], Arrays, dict[str, NDArray[Any]]]:
        settings = {name: value for name, value in vars(self).items() if name not in self._CONNECTED}
        with self._turns:
            return settings, self._state.to_copy(), self._state.to_host()

    def __setstate__(self, state: tuple[dict[str, Any], Arrays, dict[str, NDArray[Any]]]) -> None:
        settings, params, contents = state
        self._state = OptimizerState(params)
        vars(self).update(settings, backend=self._state.backend)
        self._connect()
        self._state.from_host(contents)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({len(self._state.params)} tensors on {self.backend.spec}, lr={self.lr}, "
            f"weight_decay={self.weight_decay}, groups={len(self.groups)}, steps={self.steps})"
        )

    @abstractmethod
    def _rule(self) -> tuple[Any, ...]:
        """The options that `_apply` takes, checked."""

    @abstractmethod
    def _apply(self, ops: Operations, tables: Tables, group: int, update: Update, rule: Any) -> None: ...

    def _settings(self) -> Settings:
        updates = tuple(
            checked_update(
                group.get("betas", self.betas),
                group.get("eps", self.eps),
                group.get("weight_decay", self.weight_decay),
                self.bias_correction,
            )
            for group in self.groups
        )
        max_norm = as_number("max_grad_norm", self.max_grad_norm or 0, 0)
        return Settings(updates, max_norm, self._always_measures or max_norm > 0, self._rule())

    def _factor(self) -> float:
        return 1.0 if self.schedule is None else as_number("schedule(step)", self.schedule(self.steps), 0)

    def _base_rates(self) -> list[float]:
        return [as_number("lr", group.get("lr", self.lr), 0) for group in self.groups]

    def _given(self) -> tuple[object, ...] | None:
        """The settings unchecked, to notice a change cheaply; None if one could change in place."""
        values = [getattr(self, name) for name in (*GROUP_SETTINGS, *self._OPTIONS)]
        values += [group.get(name, ...) for group in self.groups for name in GROUP_SETTINGS]
        return tuple(values) if all(value.__hash__ for value in values) else None

    def _tables(self, grads: Mapping[Name, Array], staging: Staging, own: bool = False) -> Tables:
        """Only a model's `own` gradients are sure to be aligned as an update of FP8 copies needs them."""
        trained = grads.keys() - (self._state.model.frozen if self._state.model else ())
        names = [[name for name in members if name in trained] for members in self._members]
        rows = [self._state.rows(group, grads, staging) for group in names]
        copies = [self._state.fp8_copies(group) if own else {} for group in names]
        tables = [self.backend.tensor_table(*pair) for pair in zip(rows, copies, strict=True)]
        plain = len(rows) == 1 and not copies[0]
        everything = tables[0] if plain else self.backend.tensor_table(np.concatenate(rows))
        blanks = [self.backend.zeros(blanks_size(each), np.uint8) if own else None for each in rows]
        return Tables(everything, tables, names, blanks)

    def _forget_blanks(self) -> None:
        """Before anything but a step on the model's own gradients writes the moments."""
        with self.backend.operations() as ops:
            for blanks in self._own_tables.blanks if self._own_tables else ():
                ops.zero(blanks)

    def prepare(self) -> Settings:
        """Check the settings and upload the next step's learning rates."""
        model = self._state.model
        if isinstance(model, ScaledParameters) and model.initial_scale != self._first_scale:
            raise RuntimeError("step: a newer optimizer has set this model's loss scale; use that one")
        if model is not None and model.frozen is not self._frozen:
            self._make_own_tables()
        given = self._given()
        if given is None or given != self._checked[0]:
            self._checked = given, self._settings(), self._base_rates()
        _, settings, base_rates = self._checked
        factor = self._factor()
        rates = [factor * rate for rate in base_rates]
        if rates != self._uploaded_rates:
            self.backend.upload(np.array(rates, FLOAT32), self._rates)
            self._uploaded_rates = rates
        self._turns.updates += 1
        return settings

    def _tallying(self, gradients: Sequence[Array]) -> AbstractContextManager[object]:
        """`Backend.tallying`, for a backward pass that `queue` follows at once."""
        assert self._own_tables is not None
        return self.backend.tallying(self._own_tables.everything, gradients)

    def queue(self, settings: Settings, tables: Tables | None = None) -> None:
        """The kernels of one step. They can be recorded."""
        tables = tables or self._own_tables
        assert tables is not None
        state, decided = self._state.gradient_state, {}
        with self.backend.operations() as ops:
            if settings.measure:
                ops.check_gradients(tables.everything, state, settings.max_norm, self._scaling)
                decided = {"grad_scale": state[GRAD_SCALE : GRAD_SCALE + 1], "skip": state[SKIP : SKIP + 1]}
            for i, update in enumerate(settings.updates):
                if tables.names[i]:
                    update = update._replace(
                        lr_scale=self._rates[i : i + 1], blanks=tables.blanks[i], **decided
                    )
                    self._apply(ops, tables, i, update, settings.rule)

    def step(self, grads: Arrays | None = None) -> None:
        """Update the parameters from their model's gradients, or from `grads`.

        `grads` is a list or mapping like the parameters. One that is None or absent is left alone.
        """
        if grads is not None:
            with callers_stream(self.backend, self._state.sample):
                self._step_from(grads)
        elif self._own_tables is None:
            raise ValueError("grads: got None, expected gradients, since the parameters are plain arrays")
        else:
            self._step_own()

    def _prepare_step(self) -> Settings:
        if self._scaling:
            self._state.claim_scale()
        return self.prepare()

    @exclusive
    def _step_own(self) -> None:
        self._state.check_scale()
        self.queue(self._prepare_step())
        self.steps += 1

    @exclusive
    def _step_from(self, grads: Arrays) -> None:
        self._state.follow_storage()
        staging = Staging(self.backend)
        arrays = self._state.borrow_grads(grads)
        tables, settings = self._tables(arrays, staging), self._prepare_step()
        self._state.leave_fp8_stale()
        self._forget_blanks()
        staging.run(lambda: self.queue(settings, tables))
        self.steps += 1

    @property
    def current_lr(self) -> float:
        """`lr` times the schedule's factor for the next step."""
        return float(self.lr) * self._factor()

    def _fetch(self, array: Array) -> NDArray[Any]:
        with self._turns:
            return self.backend.to_numpy(array)

    def _read(self, position: int) -> float:
        return float(self._fetch(self._state.gradient_state)[position])

    @property
    def grad_norm(self) -> float | None:
        """Of the last step, unscaled and before clipping; None if gradients are not measured."""
        return self._read(GRAD_NORM) if self._settings().measure else None

    @property
    def loss_scale(self) -> float:
        return self._read(LOSS_SCALE)

    @property
    def skipped_steps(self) -> int:
        return int(self._read(SKIPPED_STEPS))

    @property
    def counters(self) -> dict[Name, int]:
        """How many updates each parameter has had."""
        counts = self._fetch(self._state.counters)
        return dict(zip(self._state.params, map(int, counts), strict=True))

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Moments, counters, the loss scale, any FP8 scales and the schedule's position, as NumPy arrays."""
        with self._turns:
            return self._state.to_host() | {"steps": np.array(self.steps, np.int64)}

    @exclusive
    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Continue from `state_dict`, which may come from another back end."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state: got a {type(state).__name__}, expected a mapping from names to arrays")
        steps = as_integer("state['steps']", state.get("steps"), 0)
        self._forget_blanks()
        self._state.from_host({key: value for key, value in state.items() if key != "steps"})
        self.steps = steps
        if not self._scaling:  # a fixed scale is a setting, not state
            scale = self._state.gradient_state[LOSS_SCALE : LOSS_SCALE + 1]
            self.backend.upload(np.array([self._first_scale], FLOAT32), scale)


class Adam(Optimizer):
    """AdamW, or with `adam_w_mode=False` Adam with the weight decay added to the gradient.

    `params` is a model's or layer's `params`, or a list or mapping of arrays. Each of `groups` lists
    names under "params" and may set its own "lr", "betas", "eps" and "weight_decay". With clipping,
    loss scaling or `skip_nonfinite`, a step whose gradients are not finite changes no weight.
    """

    _OPTIONS = (*Optimizer._OPTIONS, "adam_w_mode")

    def __init__(self, params: Arrays, *args: Any, adam_w_mode: bool = True, **options: Any) -> None:
        self.adam_w_mode = adam_w_mode
        super().__init__(params, *args, **options)

    def _rule(self) -> tuple[bool]:
        return (as_flag("adam_w_mode", self.adam_w_mode),)

    def _apply(self, ops: Operations, tables: Tables, group: int, update: Update, rule: Any) -> None:
        ops.adam(tables.groups[group], update, *rule)


class Lamb(Optimizer):
    """LAMB: each tensor's step is scaled by ‖weights‖ / ‖update‖, within limits. Otherwise like `Adam`."""

    _OPTIONS = (*Optimizer._OPTIONS, "eps_inside_sqrt", "min_coeff", "max_coeff")
    _CONNECTED = (*Optimizer._CONNECTED, "_ratios", "_rated")

    def __init__(
        self,
        params: Arrays,
        *args: Any,
        eps_inside_sqrt: bool = False,
        min_coeff: float = 0.01,
        max_coeff: float = 10.0,
        **options: Any,
    ) -> None:
        self.eps_inside_sqrt, self.min_coeff, self.max_coeff = eps_inside_sqrt, min_coeff, max_coeff
        super().__init__(params, *args, **options)

    def _connect(self) -> None:
        super()._connect()
        self._ratios = [self.backend.zeros(len(names), FLOAT32) for names in self._members]
        self._rated: list[list[Name]] = [[] for _ in self._members]

    def _rule(self) -> tuple[bool, tuple[float, float]]:
        inside = as_flag("eps_inside_sqrt", self.eps_inside_sqrt)
        return inside, checked_limits(self.min_coeff, self.max_coeff)

    def _apply(self, ops: Operations, tables: Tables, group: int, update: Update, rule: Any) -> None:
        self._rated[group] = names = tables.names[group]
        ops.lamb(tables.groups[group], update, rule[0], rule[1], self._ratios[group][: len(names)])

    @property
    def trust_ratios(self) -> dict[Name, float]:
        """Of the last update."""
        return {
            name: float(ratio)
            for names, ratios in zip(self._rated, self._ratios, strict=True)
            for name, ratio in zip(names, self._fetch(ratios), strict=False)
        }
