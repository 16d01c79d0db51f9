"""The arrays that an optimizer works on: parameters, moments, counters and the loss scale."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._checks import check_dtype, check_shape, locate
from rawkernels._dtypes import FLOAT32, FLOAT64
from rawkernels._fp8 import Fp8
from rawkernels._host import DLPACK_ONEAPI, storage_of
from rawkernels._records import LOSS_SCALE, Array
from rawkernels._tables import Staging, backend_of, borrow_tensor, check_disjoint, settle, table_rows

from .._core.guards import Turns
from .._core.limits import allocate
from .._core.parameters import Parameters, fresh_gradient_state
from .._core.planner import Buffer

Name: TypeAlias = Any  # a string, or a position in a list
Arrays: TypeAlias = Mapping[Name, Any] | Sequence[Any]

FP8_SCALES = "fp8_scales"


class ScaledParameters(Parameters):
    """Those of a model that multiplies its loss's gradient by `loss_scale`."""

    scale_in_use: float | None = None  # the scale that the optimizer had set at the last forward pass
    initial_scale = 1.0
    rescaled_by: int | None = None  # the optimizer that may have moved the scale since the last forward pass

    _SETTINGS = *Parameters._SETTINGS, "scale_in_use", "initial_scale"


def by_name(argument: str, arrays: Arrays) -> dict[Name, Any]:
    if isinstance(arrays, Mapping):
        return dict(arrays)
    if isinstance(arrays, list | tuple):
        return dict(enumerate(arrays))
    raise TypeError(f"{argument}: got a {type(arrays).__name__}, expected a list or a mapping of arrays")


def _is_usable(key: str, values: NDArray[Any]) -> bool:
    """A negative counter, or a loss scale of 0, would turn the next step's weights into NaN."""
    if key == FP8_SCALES:  # a pass replaces any that do not suit
        return True
    return bool(0 < values[LOSS_SCALE] < np.inf if key == "gradient_state" else values[0] >= 0)


class OptimizerState:
    """A model's `Parameters` or plain arrays, with flat moments and a counter for each tensor."""

    def __init__(self, params: Arrays) -> None:
        self.model = params if isinstance(params, Parameters) else None
        self.working: dict[Name, Array] = {}
        self.given: dict[Name, Any] = {}  # the user's arrays
        self.sample: object = None  # one of the user's arrays, which tells whose stream to use
        self.params: dict[Name, Array]
        if self.model is not None:
            self.backend = backend = self.model.backend
            self.params = self.model.views(self.model.flat_master)
            if self.model.flat_working is not None:
                self.working = self.model.views(self.model.flat_working)
            self.gradient_state, self.turns = self.model.gradient_state, self.model.turns
        else:
            self.given = given = by_name("params", params)
            if not given:
                raise ValueError("params: got no arrays, expected at least one")
            if len(set(map(str, given))) < len(given):
                raise ValueError("params: got two names that are spelled alike, expected different ones")
            first, self.sample = next(iter(given.items()))
            self.backend = backend = backend_of(f"params[{first!r}]", self.sample)
            self.params = {n: borrow_tensor(backend, f"params[{n!r}]", p, True) for n, p in given.items()}
            check_disjoint(backend, self._labelled("params", self.params), {})
            self.gradient_state, self.turns = backend.asarray(fresh_gradient_state(1)), Turns(backend)
        self._storage = {name: storage_of(array) for name, array in self.given.items()}

        dtype = FLOAT64 if any(p.dtype == FLOAT64 for p in self.params.values()) else FLOAT32
        self.m, self.v = self._flat_like_params(dtype), self._flat_like_params(dtype)
        self.counters = backend.zeros(len(self.params), FLOAT32)
        self._counter = {name: self.counters[i : i + 1] for i, name in enumerate(self.params)}
        # Tables hold only addresses, and a step may still be running when its optimizer is dropped.
        held = self.model, self.params, self.m, self.v, self.counters
        weakref.finalize(self, settle, backend, *held).atexit = False

    def _flat_like_params(self, dtype: Any) -> dict[Name, Array]:
        buffers = [Buffer(str(name), tuple(p.shape), dtype) for name, p in self.params.items()]
        offsets = np.cumsum([0, *(buffer.size for buffer in buffers)]).tolist()
        advice = f"The optimizer's two moments need {2 * offsets[-1]:,} bytes in all; choose a smaller model"
        flat = allocate(self.backend, offsets[-1] // dtype.itemsize, dtype, advice, zeros=True)
        return {
            name: self.backend.view(flat, offset, buffer.shape, dtype)
            for name, buffer, offset in zip(self.params, buffers, offsets, strict=False)
        }

    @staticmethod
    def _labelled(argument: str, arrays: Mapping[Name, Array]) -> dict[str, Array]:
        return {f"{argument}[{name!r}]": array for name, array in arrays.items()}

    def start_scale(self, scale: float) -> None:
        self.backend.upload(fresh_gradient_state(scale), self.gradient_state)
        if isinstance(self.model, ScaledParameters):
            self.model.initial_scale = scale

    def check_scale(self) -> None:
        model = self.model
        if isinstance(model, ScaledParameters) and model.scale_in_use not in (None, model.initial_scale):
            raise RuntimeError(
                "step: the gradients are older than this optimizer's loss scale; compute them again"
            )

    def claim_scale(self) -> None:
        """Before a step that may move the scale, after which no other optimizer can undo the old one."""
        if isinstance(model := self.model, ScaledParameters):
            if model.rescaled_by not in (None, id(self)):
                raise RuntimeError(
                    "step: another optimizer has already stepped on these gradients, which may move their"
                    " loss scale; expected one optimizer with groups, or the same fixed loss_scale for both"
                )
            model.rescaled_by = id(self)

    def follow_storage(self) -> None:
        """Borrow again each tensor whose memory PyTorch has swapped, since the old may be freed."""
        for name, tensor in self.given.items():
            if (storage := storage_of(tensor)) != self._storage[name]:
                label = f"params[{name!r}]"
                array = borrow_tensor(self.backend, label, tensor, written=True)
                check_shape(label, array, self.params[name].shape)
                check_dtype(label, array, self.params[name].dtype)
                self.params[name], self._storage[name] = array, storage

    def borrow_grads(self, grads: Arrays) -> dict[Name, Array]:
        """The user's gradients, checked, without those that are None."""
        given = by_name("grads", grads)
        if not isinstance(grads, Mapping):
            if len(given) != len(self.params):
                raise ValueError(f"grads: got {len(given)} arrays, expected {len(self.params)}")
            given = dict(zip(self.params, grads, strict=True))
        result = {}
        for name, grad in given.items():
            if name not in self.params:
                raise ValueError(f"grads: got the name {name!r}, expected only the parameters' names")
            if grad is not None:
                result[name] = borrow_tensor(self.backend, f"grads[{name!r}]", grad, written=False)
                check_shape(f"grads[{name!r}]", result[name], self.params[name].shape)
        check_disjoint(self.backend, self._labelled("params", self.params), self._labelled("grads", result))
        return result

    def rows(self, names: Sequence[Name], grads: Mapping[Name, Array], staging: Staging) -> NDArray[Any]:
        columns = {"m": self.m, "v": self.v, "step": self._counter, "working": self.working}
        return table_rows(
            self.backend,
            grad=[staging.contiguous(grads[name], written=False) for name in names],
            param=[staging.contiguous(self.params[name], written=True) for name in names],
            **{field: [arrays[name] for name in names] for field, arrays in columns.items() if arrays},
        )

    def fp8_copies(self, names: Sequence[Name]) -> dict[int, Fp8]:
        """By their place among `names`."""
        copies = {} if self.model is None else self.model.fp8_weights
        return {i: copies[name] for i, name in enumerate(names) if name in copies}

    def leave_fp8_stale(self) -> None:
        if self.model is not None:
            self.model.fp8_stale = True

    def _saved(self) -> dict[str, Array]:
        kinds = {"exp_avg": self.m, "exp_avg_sq": self.v, "step": self._counter}
        named = {f"{kind}.{name}": array for kind, arrays in kinds.items() for name, array in arrays.items()}
        if self.model is not None and self.model.fp8_scales is not None:
            named[FP8_SCALES] = self.model.fp8_scales
        return named | {"gradient_state": self.gradient_state}

    def to_copy(self) -> Arrays:
        """The parameters, as the objects that `copy` and `pickle` must take along."""
        if any(a.__dlpack_device__()[0] == DLPACK_ONEAPI and not storage_of(a) for a in self.given.values()):
            raise TypeError(
                "params: got dpnp arrays, which cannot be copied or pickled with their optimizer; make a new"
                " one, and give it this one's state_dict()"
            )
        return self.given if self.model is None else self.model

    def to_host(self) -> dict[str, NDArray[Any]]:
        return {key: self.backend.to_numpy(array) for key, array in self._saved().items()}

    def from_host(self, state: Mapping[str, object]) -> None:
        """On an error nothing has changed. A state from before or after a change to FP8 fits too."""
        targets, staged = self._saved(), {}
        if FP8_SCALES not in state:
            targets.pop(FP8_SCALES, None)
        for key in state.keys() - targets.keys() - {FP8_SCALES}:
            raise ValueError(f"state: got the unknown key {key!r}, expected the state of these parameters")
        for key, target in targets.items():
            if key not in state:
                raise ValueError(f"state: got no {key!r}, expected the state of these parameters")
            array, on_device = locate(self.backend, f"state[{key!r}]", state[key])
            check_shape(f"state[{key!r}]", array, target.shape)
            staged[key] = np.array(
                self.backend.to_numpy(array) if on_device else array, target.dtype, order="C", copy=None
            )
        for key, host in staged.items():
            if not key.startswith("exp_avg") and not _is_usable(key, host):
                raise ValueError(f"state[{key!r}]: got {host.tolist()}, expected what state_dict gave")
        if FP8_SCALES in staged:
            self.turns.rescalings += 1
            self.leave_fp8_stale()
        for key, host in staged.items():
            if host.size:
                self.backend.upload(host, targets[key])
