"""A `Pipeline` loads once, holds little, and streams in order."""

import io
import itertools
import math
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.closeness import assert_close
from support.training_runs import labelled_rows, small_run

from rawkernels.model import Bert, Pipeline, embed, predict, train
from rawkernels.model._cli import main
from rawkernels.model._core import workspace
from rawkernels.model._hub.tokenizer import Tokenizer
from rawkernels.model._inference import pipeline as pipeline_module
from rawkernels.model._inference.served import ServedBert
from rawkernels.model._inference.stream import batches

TEXTS = [text for text, _ in labelled_rows(150, seed=3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train(**small_run(tmp_path_factory.mktemp("streaming")))["out"]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(ServedBert, "batch_tokens", 64)


def logits(predictions):
    return np.array([each.logits for each in predictions])


def tokenizer_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rawkernels-tokenizer")]


def test_it_loads_once(folder, tmp_path):
    pipeline = Pipeline(shutil.copytree(folder, tmp_path / "model"), "numpy")
    shutil.rmtree(tmp_path / "model")
    assert pipeline.task == "classify" and len(list(pipeline.predict(TEXTS[:2]))) == 2


def test_16_bit_weights_are_held_once_and_give_berts_bits(folder, backend):
    pipeline = Pipeline(folder, backend, "float16")
    params = pipeline._model("classify").bert.params
    held = [value for value in vars(params).values() if hasattr(value, "dtype") and hasattr(value, "size")]
    whole = Bert.from_pretrained(folder, backend=backend, dtype="float16")
    assert sum(each.size * each.dtype.itemsize for each in held) == 2 * whole.params.flat_master.size
    encoded = pipeline._model("classify").task.encode([p for p in pipeline.predict(TEXTS[:3])])
    expected = backend.to_numpy(whole.logits(encoded.ids, lengths=encoded.lengths))
    np.testing.assert_array_equal(logits(pipeline.predict(TEXTS[:3])), expected)


def test_a_small_batch_replays_with_each_calls_own_texts(folder, backend, monkeypatch):
    replays, record = [], backend.record

    def counting(work):
        recording = record(work)
        return lambda: replays.append(recording())

    monkeypatch.setattr(backend, "record", counting)
    pipeline, words = Pipeline(folder, backend), ["apple", "salt", "agent"]
    alone = [logits(pipeline.predict([word]))[0] for word in words]
    assert len(replays) == 2
    assert_close("logits", np.array(alone), logits(pipeline.predict(words)), 1e-5)


def test_batches_follow_tokens_unless_a_size_is_given(folder, monkeypatch):
    sizes, compute = [], ServedBert.queue

    def noting(self, ids, types, lengths, prompt_length):
        sizes.append(len(lengths))
        return compute(self, ids, types, lengths, prompt_length)

    monkeypatch.setattr(ServedBert, "queue", noting)
    list(predict(folder, TEXTS, backend="numpy"))
    list(predict(folder, TEXTS, backend="numpy", batch_size=64))
    assert sizes == [150, 64, 64, 22]


@pytest.mark.parametrize("call", ["predict", "embed", "evaluate"])
def test_batches_are_halved_until_they_fit_the_memory(folder, backend, monkeypatch, call):
    rows = [{"text": text, "label": label} for text, label in labelled_rows(1500, seed=3)]
    allocate, asked = workspace.allocate, []
    most = math.inf

    def small_card(backend, size, *others):
        asked.append(size)
        if size > most:
            raise MemoryError(f"Could not allocate {size:,} bytes")
        return allocate(backend, size, *others)

    def run(pipeline):
        if call == "evaluate":
            return np.array([pipeline.evaluate(rows)["eval_loss"]])
        return pipeline.embed(rows) if call == "embed" else logits(pipeline.predict(rows))

    monkeypatch.setattr(workspace, "allocate", small_card)
    expected, pipeline = run(Pipeline(folder, backend)), Pipeline(folder, backend)
    bert = pipeline._model("embed" if call == "embed" else "classify").bert
    most, needed, usual = 0, max(asked), bert.batch_tokens
    with pytest.raises(MemoryError, match="lower --batch-size or --max-length"):
        run(pipeline)
    assert bert.batch_tokens == usual
    most = (2 * min(asked) + needed) // 3  # a GPU needs much for any batch
    assert_close(call, run(pipeline), expected, 1e-5)
    asked.clear()
    assert_close(call, run(pipeline), expected, 1e-5)
    assert max(asked, default=0) <= most


def test_batches_cover_every_token_within_both_limits():
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = random.integers(1, 40, random.integers(0, 30)).astype(np.int32)
        tokens, most = int(random.integers(1, 200)), int(random.integers(0, 6)) or None
        parts = list(batches(lengths, tokens, most))
        assert [i for own, _ in parts for i in range(own.start, own.stop)] == list(range(len(lengths)))
        for own, span in parts:
            assert (span.start, span.stop) == (lengths[: own.start].sum(), lengths[: own.stop].sum())
            assert lengths[own][:-1].sum() < tokens and len(lengths[own]) <= (most or 30)


def test_a_texts_result_does_not_depend_on_its_neighbours(folder, backend, monkeypatch):
    whole = Pipeline(folder, backend)
    expected, vectors = logits(whole.predict(TEXTS)), whole.embed(TEXTS)
    monkeypatch.setattr(ServedBert, "batch_tokens", 64)
    pipeline = Pipeline(folder, backend)
    assert_close("logits", logits(pipeline.predict(TEXTS)), expected, 1e-5)
    assert_close("vectors", pipeline.embed(iter(TEXTS[::-1]), batch_size=3)[::-1], vectors, 1e-5)


@pytest.mark.parametrize("tokens", [65, 130, 1030, 4100])
def test_a_cpu_computes_on_little_filling(folder, tokens):
    bert, whole = (
        Pipeline(folder, "numpy")._model("classify").bert,
        Bert.from_pretrained(folder, backend="numpy"),
    )
    ids, lengths = np.arange(tokens, dtype=np.int32) % 20, np.full(tokens // 5, 5, np.int32)
    assert_close("logits", bert.queue(ids, None, lengths, None)(), whole.logits(ids, lengths=lengths), 1e-5)
    (shape,) = bert._runner.workspace._bound
    assert tokens <= shape.tokens < tokens + max(8, tokens / 128)


def test_threads_share_a_pipeline(folder, backend, small_batches):
    pipeline = Pipeline(folder, backend)

    def call(number):
        texts, length = TEXTS[number : 5 * number + 1], 8 + number
        return pipeline.embed(texts, max_length=length), logits(pipeline.predict(texts, max_length=length))

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(call, range(8)))
    for number, results in enumerate(found):
        np.testing.assert_equal(results, call(number))


def test_reading_stays_a_bounded_way_ahead(folder, small_batches):
    class Counted(list):
        read = 0

        def __iter__(self):
            for self.read, text in enumerate(super().__iter__(), 1):
                yield text

    texts = Counted(["apple"] * 400)  # 20 to a chunk
    ahead = [texts.read - each.line for each in predict(folder, texts, backend="numpy")]
    assert 40 < max(ahead) < 100


def test_an_iterator_is_read_in_the_callers_thread_and_not_past_its_batch(folder):
    answered, caller = [], threading.current_thread()

    def questions():
        for number, text in enumerate(TEXTS[:6]):
            assert threading.current_thread() is caller and len(answered) == number - number % 2
            yield text

    answered.extend(each.text for each in predict(folder, questions(), batch_size=2, backend="numpy"))
    assert answered == TEXTS[:6]


def test_a_line_on_standard_input_is_answered_before_the_next_comes(folder, monkeypatch):
    (our_input, asking), (hearing, our_output) = os.pipe(), os.pipe()
    with open(our_input) as stdin, open(our_output, "w") as stdout, ThreadPoolExecutor(2) as threads:
        monkeypatch.setattr("sys.stdin", stdin)
        monkeypatch.setattr("sys.stdout", stdout)
        status = threads.submit(main, ["predict", folder, "-", "--backend", "numpy"])
        try:
            for word in b"apple", b"salt":
                os.write(asking, word + b"\n")
                assert word in threads.submit(os.read, hearing, 1000).result(30)
        finally:
            os.close(asking)
        assert status.result(30) == 0
    os.close(hearing)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["reading", "tokenizing", "computing", "writing"])
def test_a_failure_in_any_stage_ends_all(folder, small_batches, tmp_path, monkeypatch, stage, error):
    calls = itertools.count()

    def failing(function, after):
        def call(*arguments, **options):
            if next(calls) == after:
                raise error("on purpose")
            return function(*arguments, **options)

        return call

    texts = map(failing(str, 90), TEXTS) if stage == "reading" else TEXTS
    if stage != "reading":
        owner, name = {
            "tokenizing": (Tokenizer, "encode"),
            "computing": (ServedBert, "_run"),
            "writing": (pipeline_module, "_vectors"),
        }[stage]
        monkeypatch.setattr(owner, name, failing(getattr(owner, name), 6))
    with pytest.raises(error, match="on purpose") as caught:
        embed(folder, texts, out=tmp_path / "vectors.npy", backend="numpy")
    assert caught.traceback and not tokenizer_threads() and not any(tmp_path.iterdir())


def test_a_reader_that_stops_early_leaves_no_thread(folder, small_batches):
    predictions = predict(folder, TEXTS, backend="numpy")
    assert next(predictions).line == 1 and tokenizer_threads()
    predictions.close()
    assert not tokenizer_threads()


def test_a_long_job_shows_a_bar_on_a_terminal_alone(folder, small_batches, monkeypatch):
    def shown(is_terminal, **options):
        monkeypatch.setattr("sys.stderr", screen := io.StringIO())
        screen.isatty = lambda: is_terminal
        embed(folder, TEXTS, backend="numpy", **options)
        return screen.getvalue()

    monkeypatch.setattr("rawkernels.model._core.progress._LONG_JOB", 1e6)
    assert not shown(True)
    monkeypatch.setattr("rawkernels.model._core.progress._LONG_JOB", 0)
    assert "/150" in shown(True) and not shown(False) and not shown(True, progress=False)
