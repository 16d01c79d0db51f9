"""`predict`, `embed` and `evaluate`: each is one call on a `Pipeline` that loads only what the call needs."""

from collections.abc import Iterator, Sequence
from typing import Any

from rawkernels._backend import Backend

from .._data.files import PathLike
from .._data.tables import Source
from .._hub.sentence import Floats
from .pipeline import LazyPipeline
from .predictions import Prediction as Prediction  # the first release's pickles look for it here
from .texts import Texts


class _Unset(int):
    """The default `batch_size`. Programs may read it as 64, but it leaves batches to be sized by tokens."""


_UNSET = _Unset(64)


def _cap(batch_size: int | None) -> int | None:
    return None if isinstance(batch_size, _Unset) else batch_size


def predict(
    model: PathLike,
    texts: Texts,
    *,
    batch_size: int | None = _UNSET,
    max_length: int | None = None,
    backend: str | Backend | None = None,
    dtype: object = "float32",
    keep: str | Sequence[str] | None = None,
    top_k: int | None = None,
    threshold: float | None = None,
    progress: bool = True,
    **reading: str | None,
) -> Iterator[Any]:
    """The model's answer for each text, as they are computed. See `Pipeline.predict`."""
    return LazyPipeline(model, backend, dtype).predict(
        texts,
        batch_size=_cap(batch_size),
        max_length=max_length,
        keep=keep,
        top_k=top_k,
        threshold=threshold,
        progress=progress,
        **reading,
    )


def embed(
    model: PathLike,
    texts: Texts,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    batch_size: int | None = _UNSET,
    max_length: int | None = None,
    backend: str | Backend | None = None,
    dtype: object = "float32",
    prompt: str | None = None,
    truncate_dim: int | None = None,
    progress: bool = True,
    **reading: str | None,
) -> Floats:
    """One float32 row for each text. See `Pipeline.embed`."""
    return LazyPipeline(model, backend, dtype).embed(
        texts,
        out=out,
        overwrite=overwrite,
        batch_size=_cap(batch_size),
        max_length=max_length,
        prompt=prompt,
        truncate_dim=truncate_dim,
        progress=progress,
        **reading,
    )


def evaluate(
    model: PathLike,
    data: Source,
    *,
    batch_size: int | None = None,
    max_length: int | None = None,
    backend: str | Backend | None = None,
    dtype: object = "float32",
    threshold: float | None = None,
    progress: bool = True,
    **reading: str | None,
) -> dict[str, Any]:
    """The metrics of the model's task on `data`. See `Pipeline.evaluate`."""
    return LazyPipeline(model, backend, dtype).evaluate(
        data, batch_size=batch_size, max_length=max_length, threshold=threshold, progress=progress, **reading
    )
