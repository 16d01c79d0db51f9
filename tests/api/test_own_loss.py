import numpy as np
import pytest
from scipy.special import softmax
from support.closeness import assert_all_same_bits, assert_close
from support.hardships import poisoned
from support.tiny_bert import LABELS, flat, gradients, random_batch, tiny_bert

from rawkernels.model import Adam

TOLERANCE = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 4e-2}


def cross_entropy_gradient(logits, labels):
    scored = (labels != -100)[..., None]
    return (
        (softmax(logits, axis=-1) - (np.arange(logits.shape[-1]) == labels[..., None]))
        * scored
        / scored.sum()
    )


@pytest.mark.parametrize("head", ["classify", "tag", "mlm"])
def test_cross_entropy_by_hand_gives_the_models_own_gradients(backend, dtype, head):
    with poisoned(backend):
        # A head for tokens draws its dropout by row, and with labels has only the rows that are scored.
        bert = tiny_bert(backend, head, dtype, classifier_dropout=0.0 if head == "tag" else None)
        Adam(bert.params, loss_scale=256.0)  # which both must carry
        ids, mask, labels = random_batch(head)
        bert(ids, mask, labels)
        bert.backward()
        expected = gradients(bert)
        for accumulate in False, True:
            bert.passes = 0
            logits = backend.to_numpy(bert(ids, mask, for_backward=True))
            bert.backward(accumulate, d_output=cross_entropy_gradient(logits, labels))
    for name, gradient in gradients(bert).items():
        assert_close(name, gradient, 2 * expected[name], TOLERANCE[dtype.name])


def test_hidden_states_with_dropout_match_finite_differences():
    bert, (ids, mask, _) = tiny_bert("numpy", None, "float64"), random_batch(None)
    random, start = np.random.default_rng(0), bert.state_dict()
    d_output = random.standard_normal(bert(ids, mask, for_backward=True).shape)
    bert.backward(d_output=d_output)
    direction, values = {name: random.standard_normal(w.shape) for name, w in start.items()}, []
    for sign in 1, -1:
        bert.load_state_dict({name: start[name] + sign * 1e-7 * direction[name] for name in start})
        bert.passes = 0
        values.append(np.vdot(bert(ids, mask), d_output))
    assert (values[0] - values[1]) / 2e-7 == pytest.approx(flat(gradients(bert)) @ flat(direction), 1e-6)


def test_the_gradient_may_come_in_any_form(backend):
    bert, (ids, mask, _) = tiny_bert(backend, None).eval(), random_batch(None)
    d_output = np.random.default_rng(0).integers(-4, 5, (*ids.shape, 64)).astype(np.float32)

    def run(given, **arguments):
        bert(**arguments or {"input_ids": ids, "attention_mask": mask}, for_backward=True)
        bert.backward(d_output=given)
        return gradients(bert)

    expected, reversed_rows = run(d_output), backend.asarray(d_output[::-1].copy())[::-1]
    at_padding = np.where(mask[..., None], d_output, np.nan)
    for given in d_output.tolist(), backend.asarray(d_output, "float16"), reversed_rows, at_padding:
        assert_all_same_bits(run(given), expected)
    assert_all_same_bits(run(d_output[mask], input_ids=ids[mask], lengths=mask.sum(1)), expected)
    assert not flat(run(d_output[:0], input_ids=ids[:0])).any()


@pytest.mark.parametrize("head", [None, "classify", "mlm"])
def test_the_reserved_workspace_is_enough(head):
    bert, (ids, mask, _) = tiny_bert("numpy", head), random_batch(head, (128, 90, 70, 128))
    bert.reserve(*ids.shape, tokens=mask.sum(), for_backward=True)
    reserved = bert._runner.workspace.memory
    assert reserved.size == bert.workspace_size(*ids.shape, tokens=mask.sum(), for_backward=True)
    bert.backward(d_output=bert(ids, mask, for_backward=True))
    assert bert._runner.workspace.memory is reserved


def test_misuse_is_refused_and_loses_no_pass():
    bert, (ids, mask, labels) = tiny_bert("numpy", "classify"), random_batch("classify")
    right = np.ones((3, LABELS))
    bert(ids, mask)
    with pytest.raises(RuntimeError, match="for_backward=True"):
        bert.backward(d_output=right)
    with pytest.raises(ValueError, match="loss_weight: got one without labels"):
        bert(ids, mask, for_backward=True, loss_weight=2)
    bert(ids, mask, for_backward=True)
    for wrong, message in (None, "None"), (right.T, r"shape \[5, 3\]"), (right.astype(int), "dtype int64"):
        with pytest.raises((TypeError, ValueError), match=f"d_output: got {message}"):
            bert.backward(d_output=wrong)
    with pytest.raises(TypeError, match="give a gradient as d_output="):
        bert.backward(right)
    bert.backward(d_output=right)
    bert(ids, mask, labels)
    with pytest.raises(ValueError, match="d_output: got one after a forward pass with labels"):
        bert.backward(d_output=right)
    bert.backward()
