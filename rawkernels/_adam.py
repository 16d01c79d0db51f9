"""`multi_tensor_adam`, and the cache that makes a repeated call cost one launch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._backend import Backend
from ._callers_stream import callers_stream
from ._checks import as_flag, as_integer, as_number, check_dtype, check_shape
from ._host import storage_of
from ._records import Array, Update
from ._tables import (
    Staging,
    backend_of,
    borrow_flag,
    borrow_tensor,
    check_disjoint,
    object_ids,
    table_rows,
)

_FIELDS = "grad", "param", "m", "v"
_CACHE_SIZE = 32
_MOST_STEPS = 2**31 - 1

TensorLists = Sequence[Sequence[Any]]


class _Known(NamedTuple):
    """The table of an earlier call. It keeps no tensor alive, and is forgotten when one dies."""

    identity: list[bytes]
    readings: Sequence[tuple[Callable[[TensorLists], object], object]]  # where identity does not settle it
    backend: Backend
    stream: object  # the table was uploaded on this one, and its memory returns to it
    table: Any
    watchers: list[weakref.ref[Any]]


_known: dict[object, _Known] = {}


def _identity(tensor_lists: TensorLists) -> list[bytes]:
    return [object_ids(tensors, len(tensors)) for tensors in tensor_lists]


def _torch_layout(tensor_lists: TensorLists) -> object:
    return [storage_of(tensor) for tensors in tensor_lists for tensor in tensors]


def _owners(tensor_lists: TensorLists) -> list[Any]:
    """What to watch. A dpnp array takes no weak reference, but the one that it wraps does."""
    return [t.get_array() if hasattr(t, "get_array") else t for tensors in tensor_lists for t in tensors]


def _owner_ids(tensor_lists: TensorLists) -> object:
    return object_ids(_owners(tensor_lists))


def _recall(tensor_lists: TensorLists, identity: list[bytes]) -> _Known | None:
    for known in list(_known.values())[::-1]:  # a copy, since a dying tensor may remove one
        if known.identity == identity and all(read(tensor_lists) == was for read, was in known.readings):
            return known
    return None


def _remember(tensor_lists: TensorLists, arrays: TensorLists, backend: Backend, table: Any) -> None:
    """Keep the table if a change to any tensor would be noticed. NumPy's can be resized or locked."""
    given = [tensor for tensors in tensor_lists for tensor in tensors]
    borrowed = (array for column in arrays for array in column)
    if all(a is b and not isinstance(a, np.ndarray) for a, b in zip(given, borrowed, strict=True)):
        readers = [] if _owner_ids(tensor_lists) == object_ids(given) else [_owner_ids]
    elif all(map(storage_of, given)):
        readers = [_torch_layout]
    else:
        return
    key, known = object(), _known

    def forget(_: object) -> None:
        known.pop(key, None)

    watchers = [weakref.ref(owner, forget) for owner in _owners(tensor_lists)]
    readings = [(read, read(tensor_lists)) for read in readers]
    known[key] = _Known(_identity(tensor_lists), readings, backend, backend.follow(None), table, watchers)
    for oldest in tuple(known)[:-_CACHE_SIZE]:
        known.pop(oldest, None)


def _check_lists(tensor_lists: TensorLists) -> None:
    if not (
        isinstance(tensor_lists, list | tuple)
        and len(tensor_lists) == len(_FIELDS)
        and all(isinstance(tensors, list | tuple) for tensors in tensor_lists)
    ):
        got = f"a {type(tensor_lists).__name__}"
        if isinstance(tensor_lists, list | tuple):
            got = f"[{', '.join(type(item).__name__ for item in tensor_lists[:8])}]"
        raise ValueError(f"tensor_lists: got {got}, expected four lists: [grads, params, m, v]")
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(set(lengths)) > 1:
        raise ValueError(f"tensor_lists: got lists of lengths {lengths}, expected equal lengths")


def _borrow_all(backend: Backend, tensor_lists: TensorLists) -> list[list[Array]]:
    grads, params, m, v = columns = [
        {
            (name := f"tensor_lists[{k}][{i}]"): borrow_tensor(backend, name, tensor, written=k > 0)
            for i, tensor in enumerate(tensors)
        }
        for k, tensors in enumerate(tensor_lists)
    ]
    for column in grads, m, v:
        for (label, array), param in zip(column.items(), params.values(), strict=True):
            if array.shape != param.shape:
                check_shape(label, array, param.shape)
    for (label, second), first in zip(v.items(), m.values(), strict=True):
        check_dtype(label, second, first.dtype)
    check_disjoint(backend, params | m | v, grads)
    return [list(column.values()) for column in columns]


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: object,
    tensor_lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """One Adam step on any number of tensors, in place and in one launch, with DeepSpeed's arguments.

    `tensor_lists` is [grads, params, m, v]. The arrays may come from any library, with any strides
    and floating-point types, and their device decides the back end. `mode` 0 adds the weight decay to
    the gradient, and 1 is AdamW. `step` counts from 1. `noop_flag` is None or one integer, usually an
    array on the device: if it is not 0, nothing changes. `chunk_size` has no effect.
    """
    as_integer("chunk_size", chunk_size, 1)
    decoupled, corrected = as_flag("mode", mode), as_flag("bias_correction", bias_correction)
    update = Update(
        as_number("lr", lr, 0),
        as_number("beta1", beta1, 0, below=1),
        as_number("beta2", beta2, 0, below=1),
        as_number("epsilon", epsilon, 0),
        as_number("weight_decay", weight_decay, 0),
        corrected,
        as_integer("step", step, 1 if corrected else 0, _MOST_STEPS),
    )
    _check_lists(tensor_lists)
    if not tensor_lists[1]:
        return
    first = tensor_lists[1][0]
    known = _recall(tensor_lists, _identity(tensor_lists))
    backend = known.backend if known else backend_of("tensor_lists[1][0]", first)
    with callers_stream(backend, first):
        if noop_flag is not None:
            update = update._replace(skip=borrow_flag(backend, "noop_flag", noop_flag))
        staging = Staging(backend)
        if known and known.stream == backend.follow(None):
            table = known.table
        else:
            arrays = _borrow_all(backend, tensor_lists)
            columns = {
                field: [staging.contiguous(array, written=field != "grad") for array in column]
                for field, column in zip(_FIELDS, arrays, strict=True)
            }
            table = backend.tensor_table(table_rows(backend, **columns))
            if not staging.copies:
                _remember(tensor_lists, arrays, backend, table)

        def launch() -> None:
            with backend.operations() as ops:
                ops.adam(table, update, decoupled)

        staging.run(launch)
