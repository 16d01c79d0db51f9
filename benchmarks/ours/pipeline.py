"""`Pipeline`, from Python strings to results on the host."""

import itertools
import resource
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels.model import Pipeline

from .. import pipeline_inputs as given
from ..worker import Bench, Job, Loop
from .device import held_gigabytes


def _afresh(pipeline: Pipeline) -> Pipeline:
    """Repeating a call must not gain from the words that the tokenizer remembers."""
    words = pipeline._model(pipeline.task).tokenizer._words
    assert words
    words.forget()
    return pipeline


def _embedder(bench: Bench, dtype: str) -> Pipeline:
    return Pipeline(given.model(bench), bench.backend_name, dtype)


def _check_vectors(bench: Bench, vectors: NDArray[Any], dtype: str) -> None:
    if bench.settings.ours_only:
        return
    expected = np.load(given.reference(bench))
    if dtype == "float32":
        bench.expect(
            "largest error from the peer", float(abs(vectors - expected).max() / abs(expected).max()), 1e-4
        )
    else:
        lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(expected, axis=1)
        least = ((vectors * expected).sum(axis=1) / lengths).min()
        bench.expect("1 - the least cosine with the peer", float(1 - least), 5e-4)


def embed(bench: Bench, texts: str, dtype: str) -> Job:
    pipeline, strings = _embedder(bench, dtype), given.texts(bench, texts)
    with bench.long_device_work():
        pipeline.embed(strings)

    def finish() -> None:
        _check_vectors(bench, _afresh(pipeline).embed(strings), dtype)
        bench.facts["ms"] = given.median_ms(lambda: _afresh(pipeline).embed(strings), 5)
        bench.facts["texts_per_second"] = 1e3 * len(strings) / bench.facts["ms"]

    return Job(finish)


def embed_sample(bench: Bench, texts: str, dtype: str = "float32") -> Loop:
    pipeline, strings = _embedder(bench, dtype), given.sample(bench, texts)

    def step() -> NDArray[Any]:
        return np.asarray(_afresh(pipeline).embed(strings, progress=False))

    return Loop(step, wait=lambda: None, finish=lambda: _check_vectors(bench, step(), dtype))


def query(bench: Bench) -> Loop:
    pipeline, queries = _embedder(bench, "float16"), given.queries(bench)
    first = list(itertools.islice(queries, given.WARM_UP_QUERIES))

    def one_by_one() -> NDArray[Any]:
        return np.concatenate([pipeline.embed([text]) for text in first])

    one_by_one()
    return Loop(
        lambda: _afresh(pipeline).embed([next(queries)]),
        wait=lambda: None,
        finish=lambda: _check_vectors(bench, one_by_one(), "float16"),
    )


def rank(bench: Bench) -> Job:
    pipeline, search = Pipeline(given.reranker(bench), bench.backend_name, "float16"), given.search(bench)
    pipeline.rank(*search)

    def finish() -> None:
        scores = np.array([each.score for each in sorted(pipeline.rank(*search))])
        if not bench.settings.ours_only:
            expected = {"logits": np.load(given.reference(bench))}
            bench.expect_close(
                "error from the peer", {"logits": np.log(scores / (1 - scores))}, expected, 1e-2
            )
        bench.facts["ms"] = given.median_ms(lambda: _afresh(pipeline).rank(*search), 9)

    return Job(finish)


def to_file(bench: Bench, count: int) -> Job:
    """Each line ends with its number, so that new words never stop coming."""
    pipeline, lines, out = _embedder(bench, "float16"), bench.scratch / "texts.txt", bench.scratch / "out.npy"
    count //= 1000 if bench.smoke else 1
    with lines.open("w", encoding="utf-8") as file:
        for number, text in zip(range(count), given.queries(bench), strict=False):
            print(*text.split(), number, file=file)
    pipeline.embed(given.texts(bench, "short"))

    def finish() -> None:
        bench.facts["seconds"] = given.median_ms(lambda: pipeline.embed(lines, out=out), 1) / 1e3
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        bench.facts |= {"host_gb": host, "peak_gb": host + (held_gigabytes() if bench.on_gpu else 0)}
        vectors, last = (
            np.load(out, mmap_mode="r"),
            pipeline.embed(lines.read_text("utf-8").splitlines()[-1:]),
        )
        bench.expect("missing rows", abs(count - len(vectors)), 0)
        bench.expect_close("error from the text alone", {"last row": vectors[-1:]}, {"last row": last}, 1e-2)

    return Job(finish)
