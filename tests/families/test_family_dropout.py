"""A whole step with dropout on a GPU: against float64 on the same bits, and against itself."""

import pytest
from support.closeness import assert_all_same_bits, assert_close
from support.tiny_bert import NEWER_TYPES, gradients, random_batch, tiny_bert

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("model_type", NEWER_TYPES)]


def step(backend, dtype, model_type):
    bert = tiny_bert(backend, "tag", dtype, model_type, hidden_size=128, attention_probs_dropout_prob=0.2)
    loss = bert.train().forward(*random_batch("tag", (150, 4, 70)))
    bert.backward()
    return {"loss": bert.backend.to_numpy(loss), **gradients(bert)}


def test_gradients_match_float64(backend, model_type):
    expected = step("numpy", "float64", model_type)
    for name, values in step(backend, "float32", model_type).items():
        assert_close(name, values, expected[name], 1e-4)


@pytest.mark.parametrize("dtype_name", ["float32", "float16"])
def test_a_seed_gives_the_same_bits(backend, model_type, dtype_name):
    assert_all_same_bits(step(backend, dtype_name, model_type), step(backend, dtype_name, model_type))
