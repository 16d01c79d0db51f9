"""Running a model over chunks of texts in order, with the stages overlapped.

    read chunk n + 3  →  tokenize n + 1 and n + 2  →  compute n  →  the caller uses n - 1

Only tokenizing has a thread of its own, and the device works through its queue meanwhile. All else happens
in the caller's thread, so an error or Ctrl-C unwinds as in any generator, and at most five chunks exist.
"""

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rawkernels._rounding import ceil_div
from rawkernels._threads import Pool

from .._core.messages import InputError, counted, explaining_memory
from .._core.progress import progress_bar
from .._data.columns import Example
from .._hub.tokenizer import Encoded
from .served import ServedBert
from .texts import Chunk, Feed, chunks

_TOKENIZED_AHEAD = 2


Download = Callable[[], NDArray[Any]]


class Result(NamedTuple):
    examples: list[Example]
    encoded: Encoded
    outputs: NDArray[Any]  # the head's, all finite


class Stream(NamedTuple):
    """How one call runs its texts."""

    bert: ServedBert
    encode: Callable[[Sequence[Example]], Encoded]
    batch_size: int | None
    prompt_length: int | None = None  # of the tokens that are not pooled

    def results(self, feed: Feed, max_length: int, progress: bool) -> Iterator[Result]:
        results = self._computed(chunks(feed, self.bert.batch_tokens, max_length, self.batch_size))
        with closing(results), progress_bar(progress and feed.total != 1, feed.total, "texts") as advance:
            for result in results:
                advance(len(result.examples))
                yield result

    def _tokenized(self, chunks: Iterator[Chunk]) -> Generator[tuple[Chunk, Encoded], None, None]:
        ahead: deque[tuple[Chunk, Future[Encoded]]] = deque()
        worker = Pool(1, "rawkernels-tokenizer")  # its thread starts with the first job
        try:
            for number, chunk in enumerate(chunks):
                if not ahead and (chunk.is_due or number == 0):  # there is nothing to overlap with
                    yield chunk, self.encode(chunk.examples)
                    continue
                ahead.append((chunk, worker.submit(self.encode, chunk.examples)))
                while len(ahead) > (0 if chunk.is_due else _TOKENIZED_AHEAD):
                    oldest, job = ahead.popleft()
                    yield oldest, job.result()
            for oldest, job in ahead:
                yield oldest, job.result()
        finally:
            worker.shutdown(cancel_futures=True)

    def _computed(self, chunks: Iterator[Chunk]) -> Generator[Result, None, None]:
        queued: deque[tuple[list[Example], Encoded, list[Download]]] = deque()
        with closing(self._tokenized(chunks)) as tokenized:
            for chunk, encoded in tokenized:
                downloads = self.bert.within_memory(functools.partial(self._queue, encoded))
                queued.append((chunk.examples, encoded, downloads))
                while len(queued) > (0 if chunk.is_due else 1):
                    yield self._fetch(*queued.popleft())
        for last in queued:
            yield self._fetch(*last)

    def _queue(self, encoded: Encoded, batch_tokens: int) -> list[Download]:
        ids, lengths = encoded.ids, encoded.lengths
        types = encoded.types if self.bert.config.type_vocab_size > 1 else None
        outputs = []
        for sequences, tokens in batches(lengths, batch_tokens, self.batch_size):
            work = counted(sequences.stop - sequences.start, "text")
            # An overflow is reported with its line.
            with explaining_memory(work, "lower --batch-size or --max-length"), np.errstate(all="ignore"):
                some_types = None if types is None else types[tokens]
                outputs.append(
                    self.bert.queue(ids[tokens], some_types, lengths[sequences], self.prompt_length)
                )
        return outputs

    def _fetch(self, examples: list[Example], encoded: Encoded, queued: list[Download]) -> Result:
        outputs = np.concatenate([download() for download in queued])
        if not np.isfinite(outputs).all():
            line = self._line_of(examples, int(np.isfinite(outputs).all(axis=1).argmin()))
            raise not_finite(f"the result for the text on line {line}", self.bert)
        return Result(examples, encoded, outputs)

    def _line_of(self, examples: list[Example], row: int) -> int:
        """A text may have several sequences, and a sequence a row for each token."""
        for example in examples:
            lengths = self.encode([example]).lengths
            row -= int(lengths.sum()) if self.bert.per_token else len(lengths)
            if row < 0:
                break
        return example.line


def batches(lengths: NDArray[np.int32], tokens: int, most: int | None) -> Iterator[tuple[slice, slice]]:
    """Each one's sequences and tokens. They are of like size, and pass `tokens` by less than a sequence."""
    ends = lengths.cumsum()
    total, first, start = int(ends[-1]) if len(ends) else 0, 0, 0
    while first < len(lengths):
        share = ceil_div(total - start, ceil_div(total - start, tokens))
        last = min(int(ends.searchsorted(start + share)) + 1, first + (most or len(lengths)))
        end = int(ends[last - 1])
        yield slice(first, last), slice(start, end)
        first, start = last, end


def not_finite(what: str, bert: ServedBert) -> InputError:
    advice = "the model's weights may be damaged"
    if bert.dtype.name == "float16":
        advice = "its values may pass that type's range, so try --dtype bf16 or fp32"
    return InputError(f"{what} is not finite with --dtype {bert.dtype.name}; {advice}")
