"""Where a training step's time goes, and choosing the fastest kernel for each of its products."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_integer
from rawkernels._records import Array

from .._network.batch import UNSCORED, Integers
from .._network.contrastive import Cosent, Ranking
from .._network.losses import Cells
from .._optim.optimizers import Adam
from .bert import Bert
from .encoder import Encoder

_SCORED_SHARE = 0.15


class KernelTime(NamedTuple):
    """All calls of one kernel in a step."""

    kernel: str
    calls: int
    seconds: float
    flops: int
    bytes: int


def _table(rows: list[list[str]]) -> str:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


class Profile(NamedTuple):
    """Kernels, slowest first. It prints as a table."""

    title: str
    kernels: list[KernelTime]
    peak_flops: float | None  # a second, measured on this device; None on a CPU
    peak_bytes: float | None

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def _rate(self, kernel: KernelTime) -> list[str]:
        """The kernel's rate in whichever of the card's two limits it is nearer to, and its share of that."""
        if not (self.peak_flops and self.peak_bytes and kernel.seconds and (kernel.flops or kernel.bytes)):
            return [f"{kernel.flops / kernel.seconds / 1e9:.0f} GFLOP/s" if kernel.flops else "", ""]
        flops, moved = kernel.flops / kernel.seconds, kernel.bytes / kernel.seconds
        peak_flops = self.peak_flops * (2 if "fp8" in kernel.kernel.split() else 1)
        if flops / peak_flops > moved / self.peak_bytes:
            return [f"{flops / 1e12:.0f} TFLOP/s", f"{flops / peak_flops:.0%}"]
        return [f"{moved / 1e12:.2f} TB/s", f"{moved / self.peak_bytes:.0%}"]

    def __repr__(self) -> str:
        total, title = self.seconds, self.title
        rows = [["kernel", "calls", "ms", "share", "rate", "of limit" if self.peak_flops else ""]]
        rows += [
            [k.kernel, str(k.calls), f"{1e3 * k.seconds:.3f}", f"{k.seconds / total:.1%}", *self._rate(k)]
            for k in self.kernels
        ]
        rows.append(["total", str(sum(k.calls for k in self.kernels)), f"{1e3 * total:.3f}", "", "", ""])
        if self.peak_flops and self.peak_bytes:
            title += (
                f"\nMeasured limits: {self.peak_flops / 1e12:.0f} TFLOP/s, {self.peak_bytes / 1e12:.2f} TB/s"
            )
        return f"{title}\n{_table(rows)}"


class Tuning(NamedTuple):
    """Each candidate's microseconds, by product and kernel, and the stored choices. It prints as a table."""

    title: str
    times: dict[str, dict[str, float]]
    chosen: dict[str, str]

    def __repr__(self) -> str:
        if not self.times:
            return (
                f"{self.title}\nThis back end has one kernel for each product, so there is nothing to choose."
            )
        rows = [["product", "chosen", "µs", "others, µs"]]
        for product, times in self.times.items():
            chosen = self.chosen[product]
            others = sorted((time, kernel) for kernel, time in times.items() if kernel != chosen)
            rest = ", ".join(f"{kernel} {time:.1f}" for time, kernel in others[:2])
            rows.append([product, chosen, f"{times[chosen]:.1f}", rest])
        return f"{self.title}\n{_table(rows)}"


def _product_flops(operation: str, arguments: tuple[Array, ...]) -> int:
    if not operation.startswith("linear"):
        return 0
    weight = arguments[2 if operation == "linear_grad_weight" else 1]
    return int(2 * arguments[0].shape[0] * weight.size)


class _TimedBackend:
    """Stands in for a back end that has no timeline of its own, and waits for each operation."""

    def __init__(self, backend: Backend) -> None:
        # Not through `__getattr__`, which Python's check against a protocol passes over from 3.12 on.
        members = (name for name in dir(backend) if not name.startswith("_") and name != "operations")
        vars(self).update({name: getattr(backend, name) for name in members})
        self._backend = backend
        self.calls: list[tuple[str, float, int, int]] = []

    @contextmanager
    def operations(self, scratch: Array | None = None) -> Iterator[Any]:
        with self._backend.operations(scratch) as ops:
            yield _TimedOperations(self._backend, ops, self.calls)


class _TimedOperations:
    def __init__(self, backend: Backend, ops: object, calls: list[tuple[str, float, int, int]]) -> None:
        self._backend, self._ops, self._calls = backend, ops, calls

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            self._backend.synchronize()
            start = time.perf_counter()
            getattr(self._ops, name)(*arguments, **options)
            self._backend.synchronize()
            self._calls.append((name, time.perf_counter() - start, _product_flops(name, arguments), 0))

        return call


def _layer_step(model: Encoder, backend: Any, batch: int, length: int) -> Callable[[], None]:
    twin = Encoder(model.config, model.num_layers, backend, model.dtype).train(model.training)
    noise = np.random.default_rng(0).standard_normal((batch, length, model.config.hidden_size), np.float32)
    x = backend.asarray(noise, model.dtype)
    y, dx = (backend.empty(x.shape, model.dtype) for _ in range(2))

    def step() -> None:
        twin.forward(x, out=y)
        if twin.training:
            twin.backward(x, out=dx)

    return step


def _random_labels(model: Bert, ids: Integers, random: np.random.Generator) -> NDArray[Any]:
    batch, loss = len(ids), model._network.loss
    if model.head == "mlm":
        scored = random.permutation(ids.size).reshape(ids.shape) < _SCORED_SHARE * ids.size
        return np.where(scored, ids, UNSCORED)
    if isinstance(loss, Ranking):  # the first half are anchors
        return np.where(np.arange(batch) < batch // 2, np.arange(batch) + batch // 2, UNSCORED)
    if isinstance(loss, Cosent):
        return random.random(batch // 2)
    if isinstance(loss, Cells):
        return random.random((batch, model.num_labels))
    return random.integers(0, model.num_labels, ids.shape if model.head == "tag" else batch)


def _bert_step(model: Bert, backend: Any, batch: int, length: int) -> Callable[[], object]:
    as_integer("seq_length", length, 1, model.config.max_length)
    twin, random = model._twin(backend), np.random.default_rng(0)
    ids = random.integers(0, model.config.vocab_size, (batch, length))
    if not (model.head and model.training):
        return lambda: twin.encode(ids) if model.head in (None, "mlm") else twin.logits(ids)
    labels = _random_labels(model, ids, random)
    # A scale of 1 cannot overflow, which would skip the update and hide its time.
    optimizer = Adam(twin.params, lr=1e-5, weight_decay=0.01, max_grad_norm=1.0, loss_scale=None)

    def step() -> None:
        twin.forward(ids, labels=labels)
        twin.backward()
        optimizer.step()

    return step


def _backend_of(model: object) -> Any:
    if not isinstance(model, Bert | Encoder):
        raise TypeError(f"model: got a {type(model).__name__}, expected a TransformerLayer, Encoder or Bert")
    return model.backend


def _step(
    model: Bert | Encoder, backend: Any, batch_size: int, seq_length: int
) -> tuple[str, Callable[[], object]]:
    """A title, and one step of a random twin of `model`, which is itself left alone."""
    batch, length = as_integer("batch_size", batch_size, 1), as_integer("seq_length", seq_length, 1)
    model.workspace_size(batch, length)  # which refuses a batch beyond the limits
    title = f"{model!r}\n{batch} x {length} tokens on {backend.device}"
    if isinstance(model, Bert):
        return title, _bert_step(model, backend, batch, length)
    return title, _layer_step(model, backend, batch, length)


def profile(model: Bert | Encoder, batch_size: int, seq_length: int) -> Profile:
    """Time each kernel of a step on such a batch: in training mode a whole one, and otherwise inference.

    Kernels run one at a time, so the total is a little above a real step's. `model` does not change.
    """
    backend, limits = _backend_of(model), (None, None)
    if hasattr(backend, "time_kernels"):
        title, step = _step(model, backend, batch_size, seq_length)
        calls = [launch for launch in backend.time_kernels(step) if launch.kernel != "upload"]
        del step  # its memory, before the limits take theirs
        measured = backend.limits()
        limits = measured.flops[model.dtype], measured.bytes
    else:
        timed = _TimedBackend(backend)
        title, step = _step(model, timed, batch_size, seq_length)
        step()
        calls = timed.calls = []
        step()
    by_kernel: dict[str, list[Any]] = {}
    for name, *figures in calls:
        by_kernel.setdefault(name, []).append(figures)
    kernels = [
        KernelTime(name, len(rows), *map(sum, zip(*rows, strict=True))) for name, rows in by_kernel.items()
    ]
    return Profile(title, sorted(kernels, key=lambda kernel: -kernel.seconds), *limits)


def tune(model: Bert | Encoder, batch_size: int, seq_length: int) -> Tuning:
    """Time the candidates for each product of the step that `profile` runs, and store the fastest.

    Later runs on this kind of GPU use those choices, in any process. `model` does not change.
    """
    backend = _backend_of(model)
    title, step = _step(model, backend, batch_size, seq_length)
    if not hasattr(backend, "tune"):
        return Tuning(title, {}, {})
    times = backend.tune(step)
    return Tuning(title, times, {p: kernel for p, kernel in backend.product_kernels().items() if p in times})
