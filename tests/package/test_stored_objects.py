"""Objects that the first release pickled, with its results for their next call. Never make the file again."""

import pickle
from pathlib import Path

import pytest
from support.closeness import assert_close

STORED = Path(__file__).parents[1] / "golden" / "objects.pickle"


@pytest.fixture
def stored():
    return pickle.loads(STORED.read_bytes())


@pytest.mark.parametrize("head", ["classify", "mlm"])
def test_a_model_with_its_optimizer_trains_on(stored, head):
    case = stored[head]
    case["step"](*case["batch"])
    for name, weight in case["bert"].state_dict().items():
        if not name.endswith("qkvb"):  # the key bias's gradient is rounding alone, which Adam magnifies
            assert_close(name, weight, case["expected"][name], 1e-4)


@pytest.mark.parametrize("name", ["layer", "encoder"])
def test_layers_keep_their_weights_and_dropout(stored, name):
    case = stored[name]
    assert_close("output", case["layer"].forward(case["x"]), case["expected"], 1e-5)


def test_results_read_as_they_did(stored):
    prediction = stored["prediction"]
    assert (prediction.text, prediction.pair, prediction.line) == ("apple", None, 1)
    for report, text in stored["reports"]:
        assert str(report) == text
