"""The "embed" head: a Sentence Transformers model's pooling and modules, with their weights and files."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from numpy.typing import NDArray

from rawkernels._checks import as_choice, as_integer
from rawkernels._records import Activation, PoolingMode

from .._hub import sentence as stored
from .._hub.folder import WEIGHTS, tensor_bytes
from .._hub.sentence import SentenceModel
from .._network.contrastive import Contrastive, Cosent, Ranking
from .._network.head import Head
from .._network.readouts import Pooled
from .._network.steps import Dense, Projection, Residual, Step, UnitLength, Widen

_ACTIVATIONS: dict[str, Activation] = {"tanh": "tanh", "relu": "relu", "gelu": "gelu_erf", "silu": "silu"}
_LOSSES: dict[str, type[Ranking | Cosent]] = {"ranking": Ranking, "cosent": Cosent}


def _dense_modules(sentence: SentenceModel) -> dict[stored.Dense, str]:
    """With the name of each one's step."""
    modules = (step for step in sentence.steps if isinstance(step, stored.Dense))
    return {module: f"dense{number}" for number, module in enumerate(modules, 1)}


def _dense_step(module: stored.Dense, name: str) -> Step:
    (size, width), biased = module.weight.shape, module.bias is not None
    step: Step = Projection(size, name, biased)
    if module.activation != "identity":
        step = Dense(size, _ACTIVATIONS[module.activation], name, biased)
    return step if module.residual is None else Residual(step, width, f"{name}_skip")


def embedding_head(sentence: SentenceModel, bare: Head) -> Head:
    """Steps with weights compute in the model's type. Whatever follows the last of them is in float32."""
    names = _dense_modules(sentence)
    steps: list[Step] = []
    for module in sentence.steps:
        steps.append(_dense_step(module, names[module]) if isinstance(module, stored.Dense) else UnitLength())
        if names and module is list(names)[-1]:
            steps.append(Widen())
    modes = cast(tuple[PoolingMode, ...], sentence.modes)
    readout = Pooled(modes=modes, skips_prompts=not sentence.include_prompt, widens=not names)
    return bare._replace(readout=readout, steps=tuple(steps), kept=sentence.kept_values)


def _tensors(module: stored.Dense, name: str) -> Iterator[tuple[str, str, NDArray[Any]]]:
    """Our name, the one in the module's file, and the values there."""
    yield f"head.{name}_w", "linear.weight", module.weight
    if module.bias is not None:
        yield f"head.{name}_b", "linear.bias", module.bias
    if module.residual is not None and len(set(module.residual.shape)) > 1:
        yield f"head.{name}_skip_w", "residual.weight", module.residual


def module_weights(sentence: SentenceModel) -> dict[str, NDArray[Any]]:
    """As they were read, under our names."""
    modules = _dense_modules(sentence).items()
    return {ours: values for each in modules for ours, _, values in _tensors(*each)}


def sentence_files(
    sentence: SentenceModel, hidden: int, weights: Mapping[str, NDArray[Any]], files: Mapping[Path, bytes]
) -> dict[Path, bytes]:
    """The `files` that the model came with, brought up to date."""
    if Path(stored.MODULES) not in files:
        return stored.with_pooling_files(files, sentence.modes, hidden)
    saved = dict(files)
    for module, name in _dense_modules(sentence).items():
        saved.pop(module.path / "pytorch_model.bin", None)
        tensors = {theirs: weights[ours] for ours, theirs, _ in _tensors(module, name)}
        saved[module.path / WEIGHTS] = tensor_bytes(tensors)
    return saved


def embedding_loss(name: object, matryoshka: object, columns: int, flag: str = "matryoshka") -> Contrastive:
    kind = _LOSSES[as_choice("loss", name, tuple(_LOSSES))]
    if isinstance(matryoshka, str) or not isinstance(matryoshka, Sequence):
        raise TypeError(f"{flag}: got {matryoshka!r:.80}, expected a list of sizes")
    prefixes = {as_integer(flag, size, 1, columns) for size in matryoshka} - {columns}
    return kind(columns, tuple(sorted(prefixes, reverse=True)))
