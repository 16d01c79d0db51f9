"""Any batch gives the float64 reference's loss and gradients, and touches nothing but its own buffers."""

from hypothesis import given
from hypothesis import strategies as st
from support.closeness import assert_all_same_bits, assert_close
from support.hardships import guarded, poisoned, seeded
from support.layer_reference import MEMORY_FLAGS
from support.tiny_bert import gradients, random_batch, tiny_bert

LENGTHS = st.lists(st.one_of(st.integers(0, 20), st.integers(125, 135)), max_size=4)


def test_any_model_on_any_batch(backend):
    @seeded(4 if backend.name == "cuda" else 10)
    @given(
        st.sampled_from(["mlm", "classify"]),
        st.sampled_from(["bert", "roberta"]),
        st.fixed_dictionaries(dict.fromkeys(MEMORY_FLAGS, st.booleans())),
        LENGTHS.flatmap(lambda lengths: st.permutations([9, *lengths])),
        st.sampled_from(["padded", "packed", "holes"]),
    )
    def check(head, model_type, flags, lengths, form):
        ids, mask, labels = random_batch(head, lengths)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}
        if form == "packed":
            batch = {"input_ids": ids[mask], "labels": labels[mask] if head == "mlm" else labels}
            batch["lengths"] = lengths
        elif form == "holes":
            mask &= (ids % 5 > 0) | (labels >= 0 if head == "mlm" else False)

        def results(where, dtype):
            bert = tiny_bert(where, head, dtype, model_type, **flags)
            loss = bert.forward(**batch)
            bert.backward()
            return {"loss": bert.backend.to_numpy(loss)} | gradients(bert)

        with poisoned(backend):
            actual = results(backend, "float32")
        for name, expected in results("numpy", "float64").items():
            assert_close(name, actual[name], expected, 1e-4)
        with guarded(backend):
            assert_all_same_bits(results(backend, "float32"), actual)

    check()
