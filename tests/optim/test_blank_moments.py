"""Adam skips the moments of rows that have had no gradient, and gives the bits of an update that does not."""

import copy

import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.tiny_bert import flat, tiny_bert

from rawkernels.model import Adam, TrainStep

WORDS = 3001


class Twins:
    """The first model takes recorded steps. The second is given its gradients, and so notes no blanks."""

    def __init__(self, backend, dtype, **options):
        self.berts = [tiny_bert(backend, "classify", dtype, vocab_size=WORDS) for _ in range(2)]
        options = {"lr": 0.01, "weight_decay": 0.1, "max_grad_norm": 0.1, "loss_scale": None} | options
        self.optimizers = [Adam(bert.params, **options) for bert in self.berts]
        self.recorded, self.random = TrainStep(self.berts[0], self.optimizers[0]), np.random.default_rng(0)

    def train(self, steps):
        for _ in range(steps):
            self.recorded(self.random.integers(1, WORDS, (2, 9)), None, [0, 1])
            self.optimizers[1].step(self.berts[0].grads)

    def noise(self, like):
        return {name: self.random.random(array.shape, np.float32) for name, array in like.items()}

    def assert_same(self):
        assert_same_bits("weights", *(flat(bert.state_dict()) for bert in self.berts))
        assert_same_bits("moments", *(flat(optimizer.state_dict()) for optimizer in self.optimizers))
        if self.berts[0].params.flat_working is not None:
            copies = (bert.backend.to_numpy(bert.params.flat_working) for bert in self.berts)
            assert_same_bits("working copies", *copies)


@pytest.mark.parametrize("options", [{}, {"adam_w_mode": False}, {"weight_decay": 0}], ids=str)
def test_rows_that_get_their_first_gradient_at_any_step(backend, dtype, options):
    twins = Twins(backend, dtype, **options)
    twins.train(6)
    twins.assert_same()


@pytest.mark.parametrize("writer", ["load_state_dict", "step", "weight decay"])
def test_blank_moments_that_are_written_otherwise_are_read_again(backend, writer):
    twins = Twins(backend, "bf16" if backend.name == "cuda" else "fp32")
    twins.train(2)
    state = twins.optimizers[0].state_dict()
    state |= twins.noise({key: value for key, value in state.items() if key.startswith("exp_avg")})
    grads = {name: backend.asarray(each) for name, each in twins.noise(twins.berts[0].grads).items()}
    for optimizer in twins.optimizers:
        if writer == "load_state_dict":
            optimizer.load_state_dict(state)
        elif writer == "step":
            optimizer.step(grads)
        else:
            optimizer.adam_w_mode = False
    twins.train(1)
    for optimizer in twins.optimizers:
        optimizer.adam_w_mode = True
    twins.train(2)
    twins.assert_same()


@pytest.mark.parametrize("change", ["freeze", "load_state_dict", "view", "copy"])
def test_blanks_follow_a_change_of_the_model(backend, change):
    groups = [{"params": ["embeddings.words"], "lr": 0.02}]
    twins = Twins(backend, "bf16" if backend.name == "cuda" else "fp32", groups=groups)
    twins.train(2)
    words = twins.noise(twins.berts[0].grads)["embeddings.words"]
    for bert in twins.berts:
        if change == "freeze":
            bert.freeze("embeddings.words")
        elif change == "load_state_dict":
            bert.load_state_dict({"embeddings.words": words}, strict=False)
        elif change == "view":
            backend.upload(words, bert.params["embeddings.words"])
    if change == "copy":
        twins = copy.deepcopy(twins)
    twins.train(1)
    for bert in twins.berts:
        bert.unfreeze()
    twins.train(2)
    twins.assert_same()


@pytest.mark.gpu
def test_most_of_a_large_table_is_found_blank(backend):
    twins = Twins(backend, "bf16")
    twins.train(2)
    (blanks,) = twins.optimizers[0]._own_tables.blanks
    pieces = WORDS * twins.berts[0].config.hidden_size // 128
    assert np.unpackbits(backend.to_numpy(blanks)).sum() > 0.8 * pieces
