"""A model's parameters and gradients, as named views of flat arrays."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_flag, byte_range, check_shape, locate
from rawkernels._dtypes import FLOAT32, FLOATS, DType, wide
from rawkernels._fp8 import Fp8, transposed_shape
from rawkernels._records import GRAD_SCALE, GRADIENT_STATE_SIZE, LOSS_SCALE, Array
from rawkernels._tables import hand_back

from .guards import Turns, exclusive
from .layout import Shapes, lay_out
from .limits import allocate
from .planner import BYTE, Buffer, Plan

_CONTENTS = "flat_master", "flat_grad", "gradient_state"


def fresh_gradient_state(scale: float) -> NDArray[Any]:
    """What `Operations.check_gradients` starts from."""
    state = np.zeros(GRADIENT_STATE_SIZE, FLOAT32)
    state[[LOSS_SCALE, GRAD_SCALE]] = scale
    return state


class Parameters(Mapping[str, Array]):
    """The master weights by name: float32 (float64 in a float64 model), and free to be written in place.

    A 16-bit model computes with a rounded working copy. Optimizers keep that up to date for free, but
    once a view has been taken from this mapping, every forward pass first makes the copy again. Use
    `state_dict` to read the weights without that cost.

    The mapping, `grads`, `state_dict` and `load_state_dict` are public. The other members are for
    the models and optimizers of this package, and may change.
    """

    _SETTINGS: tuple[str, ...] = "backend", "dtype", "slots", "frozen"  # what a copy takes over as it is
    frozen: frozenset[str] = frozenset()  # no optimizer touches these, and their gradients stay zero
    exposed = False  # whether the user may be holding a master view
    fp8_scales: Array | None = None  # as the last pass in FP8 left them
    fp8_weights: Mapping[str, Fp8] = MappingProxyType({})  # copies of the layers' matrices
    fp8_stale = True  # whether the weights or the scales have changed without those

    def __init__(
        self,
        backend: Backend,
        dtype: DType,
        shapes: Shapes,
        padded_rows: Mapping[str, int] | None = None,
    ) -> None:
        self.backend, self.dtype = backend, dtype
        self.slots, size = lay_out(shapes, padded_rows)
        self._allocate(size)

    def _allocate(self, size: int) -> None:
        backend, dtype, narrow = self.backend, self.dtype, self.dtype != wide(self.dtype)
        needed = size * (2 * wide(dtype).itemsize + narrow * dtype.itemsize)
        advice = f"The weights and their gradients need {needed:,} bytes in all; choose a smaller model"
        self.flat_master = allocate(backend, size, wide(dtype), advice, zeros=True)
        self.flat_grad = allocate(backend, size, wide(dtype), advice, zeros=True)
        self.flat_working = allocate(backend, size, dtype, advice, zeros=True) if narrow else None
        computed = self.flat_master if self.flat_working is None else self.flat_working
        self.kernel_weights = self.views(computed, padded=True)
        self.kernel_grads = self._gradient_targets(self.frozen)
        self.grads: Mapping[str, Array] = MappingProxyType(self.views(self.flat_grad))
        self._masters = self.views(self.flat_master)
        self._weight_bytes = range(*byte_range(backend, self.flat_master))
        self._gradient_bytes = range(*byte_range(backend, self.flat_grad))

        self.gradient_state = backend.asarray(fresh_gradient_state(1))
        self.loss_scale = self.gradient_state[LOSS_SCALE : LOSS_SCALE + 1]
        self.turns = self._turns = Turns(backend)

    def start_fp8(self, scales_shape: tuple[int, ...], places: dict[str, int]) -> None:
        """Make `fp8_scales`, and a copy of each matrix that has a place among them."""
        self.fp8_scales, self._fp8_places = self.backend.zeros(scales_shape), places
        shapes, scales = {name: self.slots[name].shape for name in places}, self.fp8_scales.reshape(-1)
        plan = Plan(
            Buffer(name + form, each, BYTE)
            for name, shape in shapes.items()
            for form, each in (("", shape), (".T", transposed_shape(*shape)))
        )
        advice = "That is for the weights in FP8; choose a smaller model"
        forms = plan.bind(self.backend, allocate(self.backend, plan.size, BYTE, advice))

        def copy(name: str, place: int) -> Fp8:
            arrays = scales[place : place + 1], forms[name], forms[f"{name}.T"], self.kernel_weights[name]
            return Fp8(forms[name].shape, self.dtype, False, *arrays)

        self.fp8_weights = {name: copy(name, place) for name, place in places.items()}

    def _gradient_targets(self, frozen: frozenset[str]) -> dict[str, Array]:
        """A frozen matrix has none. A frozen vector's is a by-product of a kernel, and is thrown away."""
        grads = self.views(self.flat_grad, padded=True)
        targets = {name: grad for name, grad in grads.items() if name not in frozen}
        for name in frozen:
            if grads[name].ndim == 1:
                targets[name] = self.backend.zeros(grads[name].shape, grads[name].dtype)
        return targets

    def set_frozen(self, names: Iterable[str]) -> None:
        """Whatever was made from `kernel_grads` must then be made again."""
        if (frozen := frozenset(names)) == self.frozen:
            return
        self.backend.synchronize()  # queued work may still use the arrays that are dropped
        self.kernel_grads = self._gradient_targets(frozen)
        with self.backend.operations() as ops:
            for name in frozen - self.frozen:
                ops.zero(self.grads[name])
        self.frozen = frozen

    def __getstate__(self) -> dict[str, Any]:
        names = _CONTENTS if self.fp8_scales is None else (*_CONTENTS, "fp8_scales")
        with self.turns:
            contents = {name: self.backend.to_numpy(getattr(self, name)) for name in names}
        settings = self._SETTINGS if self.fp8_scales is None else (*self._SETTINGS, "_fp8_places")
        return {name: getattr(self, name) for name in settings} | contents

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._SETTINGS if name in state})
        self._allocate(state["flat_master"].size)
        for name in _CONTENTS:
            self.backend.upload(state[name], getattr(self, name))
        if "fp8_scales" in state:
            self.start_fp8(state["fp8_scales"].shape, state["_fp8_places"])
            self.backend.upload(state["fp8_scales"], self.fp8_scales)
        self.refresh(force=True)

    def __getitem__(self, name: str) -> Array:
        view = self._masters[name]
        self.exposed = True
        return view

    def __contains__(self, name: object) -> bool:
        return name in self.slots

    def __iter__(self) -> Iterator[str]:
        return iter(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Parameters({len(self)} tensors, {self.count:,} values, {self.dtype} on {self.backend.spec})"

    @property
    def count(self) -> int:
        return sum(slot.size for slot in self.slots.values())

    def views(self, flat: Array, padded: bool = False) -> dict[str, Array]:
        """Named views of any array that is laid out like `flat_master`, such as a moment."""
        view, dtype = self.backend.view, flat.dtype
        return {
            name: view(flat, slot.offset * dtype.itemsize, slot.padded_shape if padded else slot.shape, dtype)
            for name, slot in self.slots.items()
        }

    def names_in(self, parts: Sequence[object]) -> frozenset[str]:
        """Those that start with one of `parts` and a dot, or are one; without parts, all."""
        found: set[str] = set()
        for part in parts:
            if not isinstance(part, str):
                raise TypeError(f"parts: got {part!r:.80}, expected each name as an argument of its own")
            inside = {name for name in self.slots if f"{name}.".startswith(f"{part}.")}
            if not inside:
                known = list(dict.fromkeys(name.rpartition(".")[0] for name in self.slots))
                shown = ", ".join(known if len(known) <= 6 else [*known[:2], "...", *known[-3:]])
                raise ValueError(f"parts: got {part!r:.80}, expected a weight's name or one of {shown}")
            found |= inside
        return frozenset(found or self.slots)

    def among_weights(self, array: Array) -> bool:
        """Whether an array on the device is a view of the master weights."""
        return self.backend.address(array) in self._weight_bytes

    def among_gradients(self, array: Array) -> bool:
        return self.backend.address(array) in self._gradient_bytes

    def fill(self, weights: Iterable[tuple[str, NDArray[Any]]]) -> list[str]:
        """Set masters from host arrays that are known to fit, one at a time. Gives their names."""
        names = []
        for name, values in weights:
            master = self._masters[name]
            if values.dtype in FLOATS and values.itemsize == 2 and master.dtype == FLOAT32:
                narrow = self.backend.asarray(values)  # NumPy takes longer to widen it than to read it
                with self.backend.operations() as ops:
                    ops.copy(narrow, master)
            else:
                self.backend.upload(values.astype(master.dtype, copy=False), master)
            names.append(name)
        self.refresh(force=True)
        return names

    def refresh(self, force: bool = False) -> None:
        """Round the masters into the working copy if the user may have changed them."""
        if not (self.exposed or force):
            return
        self.fp8_stale = True
        if self.flat_working is not None:
            with self.backend.operations() as ops:
                ops.copy(self.flat_master, self.flat_working)

    def begin_fp8_pass(self, round_weights: Callable[[], None]) -> None:
        """After `refresh`. Copies are written only now, so that the order of loading changes no scale."""
        self.turns.rescalings += 1
        if self.fp8_stale:
            round_weights()
            self.fp8_stale = False

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the master weights, as NumPy arrays."""
        with self.turns:
            return {name: self.backend.to_numpy(view) for name, view in self._masters.items()}

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """`state_dict` as views of one array, so any of them keeps all. Its large pages fill faster."""
        with self.turns:
            flat = self.backend.to_numpy(self.flat_master)
        return {
            name: flat[slot.offset :][: slot.size].reshape(slot.shape) for name, slot in self.slots.items()
        }

    @exclusive
    def load_state_dict(self, state: Mapping[str, object], strict: bool = True) -> None:
        """Set the weights from floating-point arrays of any library. On an error none has changed.

        Without `strict`, names that are missing keep their values and unknown ones are ignored.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state: got a {type(state).__name__}, expected a mapping from names to arrays")
        missing = [name for name in self.slots if name not in state]
        unknown = [name for name in state if name not in self.slots]
        if as_flag("strict", strict) and (missing or unknown):
            lists = {"missing": missing, "unknown": unknown}
            faults = "; ".join(f"{kind} {_some(names)}" for kind, names in lists.items() if names)
            raise ValueError(f"state: expected exactly this model's {len(self)} names; {faults}")
        staged = {name: self._stage(name, state[name]) for name in self.slots if name in state}
        with self.backend.operations() as ops:
            for name, array in staged.items():
                ops.copy(array, self._masters[name])
        self.turns.updates += 1
        self.refresh(force=True)
        hand_back(self.backend, *(state[name] for name in staged))

    def _stage(self, name: str, value: object) -> Array:
        """`value`, checked, on the device, and safe from the writes to other parameters."""
        backend, label = self.backend, f"state[{name!r}]"
        array, on_device = locate(backend, label, value)
        check_shape(label, array, self.slots[name].shape)
        if hasattr(value, "dtype") and array.dtype not in FLOATS:
            raise TypeError(f"{label}: got dtype {array.dtype}, expected a floating-point type")
        if on_device and not self.among_weights(array):
            return array
        return backend.asarray(backend.to_numpy(array) if on_device else array, self.flat_master.dtype)


class Weights(Parameters):
    """For inference alone: each weight once, in the type that is computed in, and no gradients."""

    def _allocate(self, size: int) -> None:
        backend = self.backend
        self.flat_master = allocate(backend, size, self.dtype, "Choose a smaller model", zeros=True)
        self.flat_grad, self.flat_working = backend.empty(0, wide(self.dtype)), None
        self.kernel_weights, self.kernel_grads = self.views(self.flat_master, padded=True), {}
        self._masters = self.views(self.flat_master)
        self.turns = self._turns = Turns(backend)

    def set_frozen(self, names: Iterable[str]) -> None:
        self.frozen = frozenset(names)

    def fill(self, weights: Iterable[tuple[str, NDArray[Any]]]) -> list[str]:
        with np.errstate(over="ignore"):  # the results that such a weight spoils are refused
            return super().fill(weights)


def _some(names: list[str]) -> str:
    shown = ", ".join(map(str, names[:6]))
    return shown if len(names) <= 6 else f"{shown} and {len(names) - 6} more"
