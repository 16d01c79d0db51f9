"""`rawkernels check`: this machine's kernels against NumPy, and a step's time, as a report to send us."""

import argparse
import contextlib
import functools
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rawkernels
from rawkernels._backend import Backend
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, as_dtype
from rawkernels._select import get_backend

from .._api.bert import Bert
from .._api.config import BertConfig
from .._api.encoder import TransformerLayer
from .._api.profile import profile
from .._api.train_step import TrainStep
from .._families import MODEL_TYPES, family_of
from .._layers.config import LayerConfig
from .._optim.optimizers import Adam, Lamb

#: The largest ‖result - expected‖ / ‖expected‖ of any output or gradient.
LIMITS = {FLOAT32: 1e-4, FLOAT16: 3e-3, BFLOAT16: 2e-2}

#: A pooler is not run. DeBERTa's table has a shift whose gradient nearly cancels, which leaves rounding.
_UNCHECKED = "head.", "embeddings.relative_norm_b"
_UNSCORED = -100
_TIMED_STEPS, _SLOWEST_KERNELS = 5, 5

Results = dict[str, NDArray[Any]]
Case = Callable[[Backend, DType], Results]


def add_check_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("--backend", metavar="NAME", help="(default: the best one present)")
    command.add_argument("--dtype", metavar="NAME", help="fp32, fp16 or bf16 (default: all that it has)")


def _normal(random: np.random.Generator, shape: tuple[int, ...], deviation: float = 1) -> NDArray[Any]:
    """Values that every type holds exactly, so that one reference serves them all."""
    values = deviation * random.standard_normal(shape, np.float32)
    return values.astype(FLOAT16).astype(BFLOAT16).astype(np.float32)


def _randomize(model: TransformerLayer | Bert, random: np.random.Generator) -> None:
    """Matrices that keep their inputs' size, so that attention is far from even; and no zero biases."""
    model.load_state_dict(
        {
            name: _normal(random, like.shape, like.shape[-1] ** -0.5 if like.ndim > 1 else 0.5)
            for name, like in model.grads.items()
        }
    )


def _fetch(backend: Backend, arrays: Mapping[str, Any]) -> Results:
    return {name: backend.to_numpy(array).astype(np.float64) for name, array in arrays.items()}


def _layer(config: LayerConfig, lengths: list[int], padded: bool, backend: Backend, dtype: DType) -> Results:
    random, layer = np.random.default_rng(0), TransformerLayer(config, backend, dtype)
    _randomize(layer, random)
    tokens = (len(lengths), max(lengths)) if padded else (sum(lengths),)
    x, dy = (backend.asarray(_normal(random, (*tokens, config.hidden_size)), dtype) for _ in range(2))
    if padded:
        y = layer.forward(x, np.arange(max(lengths)) < np.array(lengths)[:, None])
    else:
        y = layer.forward(x, lengths=lengths)
    return _fetch(backend, {"output": y, "input gradient": layer.backward(dy), **layer.grads})


def _masked_lm(backend: Backend, dtype: DType) -> Results:
    random, lengths = np.random.default_rng(0), [40, 7, 64, 23]
    bert = Bert(BertConfig(500, 128, 1, 4, 256), "mlm", backend=backend, dtype=dtype)
    _randomize(bert, random)
    ids = random.integers(0, 500, sum(lengths))
    # The sum, since float16's gradients of a mean would need a loss scale.
    loss = bert.forward(ids, labels=np.where(ids % 3, _UNSCORED, ids), lengths=lengths, loss_weight=1.0)
    bert.backward()
    return _fetch(backend, {"loss": loss, **bert.grads})


def _encoder(config: BertConfig, backend: Backend, dtype: DType) -> Results:
    random, lengths = np.random.default_rng(0), [200, 7, 70]
    bert = Bert(config, None, backend=backend, dtype=dtype)
    _randomize(bert, random)
    y = bert.forward(random.integers(2, config.vocab_size, sum(lengths)), lengths=lengths, for_backward=True)
    bert.backward(d_output=backend.asarray(_normal(random, y.shape), dtype))
    used = {name: gradient for name, gradient in bert.grads.items() if not name.startswith(_UNCHECKED)}
    return _fetch(backend, {"output": y, **used})


def _updates(backend: Backend, dtype: DType) -> Results:
    """The change that two steps make, which is far smaller than the weights themselves."""
    results: Results = {}
    for kind in Adam, Lamb:
        random, layer = np.random.default_rng(0), TransformerLayer(LayerConfig(64, 1, 200), backend, dtype)
        _randomize(layer, random)
        before = layer.state_dict()
        optimizer = kind(layer.params, lr=0.1, weight_decay=0.1, max_grad_norm=1.0, loss_scale=None)
        for _ in range(2):
            for gradient in layer.grads.values():
                backend.upload(_normal(random, gradient.shape).astype(gradient.dtype), gradient)
            optimizer.step()
        results |= {
            f"{name} after {kind.__name__}": new - before[name] for name, new in layer.state_dict().items()
        }
    return results


def _family_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for name in MODEL_TYPES:
        if sample := family_of(name).sample:
            config = BertConfig(
                500, 128, num_attention_heads=2, intermediate_size=256, model_type=name, **sample
            )
            cases[family_of(name).class_prefix] = functools.partial(_encoder, config)
    return cases


def _cases(backend: Backend) -> dict[str, Case]:
    """They reach each kind of attention kernel. A GPU needs many heads for the joint backward."""
    many = [200 - n * 37 % 120 for n in range(264 if backend.name == "cuda" else 3)]
    post_norm = LayerConfig(128, 4, 256, pre_layer_norm=False, gelu="erf")

    def layer(config: LayerConfig, lengths: list[int], padded: bool = False) -> Case:
        return functools.partial(_layer, config, lengths, padded)

    return {
        "Layer, short sequences": layer(post_norm, [40, 1, 0, 64, 23]),
        "Layer, many sequences": layer(LayerConfig(128, 2, 256), many),
        "Layer, padded": layer(LayerConfig(128, 2, 256), [300, 170], padded=True),
        "Layer, long and causal": layer(LayerConfig(128, 1, 256, causal=True), [600, 129]),
        "Masked-LM model": _masked_lm,
        **_family_cases(),
        "Adam and LAMB": _updates,
    }


def _worst_error(results: Results, expected: Results) -> tuple[float, str]:
    def error(name: str) -> float:
        relative = float(np.linalg.norm(results[name] - expected[name]) / np.linalg.norm(expected[name]))
        return np.inf if np.isnan(relative) else relative

    return max((error(name), name) for name in expected)


def _compare(case: Case, backend: Backend, dtype: DType, expected: Results) -> tuple[str, str | None]:
    """A cell of the table, and what is wrong, if anything."""
    try:
        first, second = case(backend, dtype), case(backend, dtype)
    except Exception as error:  # the rest of the report is worth the more for it
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    worst, name = _worst_error(first, expected)
    if worst > LIMITS[dtype]:
        return f"{worst:.1e} WRONG", f"{name} is off by {worst:.1e}"
    if changed := [name for name in first if not np.array_equal(first[name], second[name])]:
        return f"{worst:.1e} VARIES", f"{changed[0]} has other bits on a second run"
    return f"{worst:.1e}", None


def _compile_side_by_side(backend: Backend, cases: Iterable[Case], dtypes: list[DType]) -> None:
    def launch_all() -> None:
        for case, dtype in itertools.product(cases, dtypes):
            # No kernel runs, so the results are whatever memory held. An error will come again.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                case(backend, dtype)

    backend.compile_ahead(launch_all)


def _table(backend: Backend, dtypes: list[DType], faults: list[str]) -> Iterator[str]:
    def row(title: str, cells: list[str]) -> str:
        return (f"{title:<24}" + "".join(f"{cell:<16}" for cell in cells)).rstrip()

    yield row("Error from NumPy", [dtype.name for dtype in dtypes])
    cases = _cases(backend)
    _compile_side_by_side(backend, cases.values(), dtypes)
    for title, case in cases.items():
        expected = case(get_backend("numpy"), FLOAT64)
        found = {dtype: _compare(case, backend, dtype, expected) for dtype in dtypes}
        faults += [f"{title}, {dtype.name}: {fault}" for dtype, (_, fault) in found.items() if fault]
        yield row(title, [cell for cell, _ in found.values()])
    yield row("Limit", [f"{LIMITS[dtype]:.1e}" for dtype in dtypes])


def _speed(backend: Backend, dtype: DType) -> Iterator[str]:
    if backend.name == "cuda":
        name, config, batch, length = "BERT-base", BertConfig(), 8, 512
    else:
        name, config, batch, length = "two small layers", BertConfig(2000, 128, 2, 2, 512), 4, 128
    bert = Bert(config, "mlm", backend=backend, dtype=dtype)
    kernels = profile(bert, batch, length).kernels
    step = TrainStep(bert, Adam(bert.params, lr=1e-5, max_grad_norm=1.0, loss_scale=None))
    ids = np.random.default_rng(0).integers(0, config.vocab_size, (batch, length))
    labels, seconds = np.where(ids % 7, _UNSCORED, ids), []
    for _ in range(1 + _TIMED_STEPS):  # the first records the step
        start = time.perf_counter()
        step(ids, None, labels)
        backend.synchronize()
        seconds.append(time.perf_counter() - start)
    median, total = statistics.median(seconds[1:]), sum(kernel.seconds for kernel in kernels)
    yield (
        f"Masked-LM step, {name}, {batch} x {length}, {dtype.name}: "
        f"{1e3 * median:.1f} ms, {ids.size / median:,.0f} tokens/s"
    )
    yield from (f"{kernel.seconds / total:6.1%}  {kernel.kernel}" for kernel in kernels[:_SLOWEST_KERNELS])


def run_check(backend: str | None = None, dtype: object = None) -> None:
    opened, start = get_backend(backend), time.perf_counter()
    dtypes = [one for one in LIMITS if one in opened.dtypes]
    if dtype is not None:
        if as_dtype(dtype) not in dtypes:
            raise ValueError(f"--dtype: got {dtype!r}, expected one of {', '.join(d.name for d in dtypes)}")
        dtypes = [as_dtype(dtype)]

    say = functools.partial(print, flush=True)  # a crash should leave the lines before it
    say(f"rawkernels {rawkernels.__version__}, Python {platform.python_version()}, {platform.platform()}")
    say(f"{opened.spec}: {opened.device}")
    if hasattr(opened, "describe"):
        say(opened.describe())
    say()
    faults: list[str] = []
    for line in _table(opened, dtypes, faults):
        say(line)
    say()
    if faults:
        say(*faults, sep="\n")
        raise ValueError(f"{len(faults)} of the checks failed; please send this report with a bug report")
    say(*_speed(opened, dtypes[-1] if opened.name == "cuda" else dtypes[0]), sep="\n")
    say(f"\nAll checks passed, in {time.perf_counter() - start:.0f} s.")
