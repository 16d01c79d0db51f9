"""ONNX Runtime on the CPU, from Python strings to vectors, on batches that are sorted by length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from .. import pipeline_inputs as given
from ..recipes import MINILM
from ..worker import Bench, Loop


def embed(bench: Bench, texts: str, size: int, is_reference: bool) -> Loop:
    session = onnxruntime.InferenceSession(bench.model(MINILM) / "onnx/model.onnx")
    tokenizer, strings = given.tokenizer(bench), given.sample(bench, texts)

    def vectors_of(rows: Sequence[list[int]]) -> NDArray[Any]:
        ids, mask = np.zeros((2, len(rows), len(rows[-1])), np.int64)
        for place, row in enumerate(rows):
            ids[place, : len(row)], mask[place, : len(row)] = row, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums: NDArray[Any] = np.einsum("bl,blh->bh", mask.astype(np.float32), session.run(None, inputs)[0])
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return sums

    def encode() -> NDArray[Any]:
        rows = [each.ids for each in tokenizer.encode_batch_fast(strings)]
        order = np.argsort([len(row) for row in rows], kind="stable")
        batches = ([rows[i] for i in order[start : start + size]] for start in range(0, len(rows), size))
        return np.concatenate([vectors_of(batch) for batch in batches])[np.argsort(order)]

    if is_reference:
        np.save(given.reference(bench), encode())
    return Loop(encode, wait=lambda: None)
