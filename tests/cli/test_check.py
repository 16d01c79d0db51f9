"""`rawkernels check` passes on kernels that are right, and names those that are not."""

import itertools

import numpy as np
import pytest

from rawkernels.model._cli import check, main


def test_a_report(backend, capsys):
    assert main(["check", "--backend", backend.spec, *["--dtype", "fp16"] * (backend.name != "cuda")]) == 0
    report = capsys.readouterr().out
    titles = "Layer", "ModernBert", "DebertaV2", "MPNet", "Qwen3"
    errors = [float(line.split()[-1]) for line in report.splitlines() if line.startswith(titles)]
    assert len(errors) == 8 and all(1e-5 < error < 2e-2 for error in errors)
    assert backend.device in report and "tokens/s" in report and "All checks passed" in report


def test_each_kind_of_fault_is_named(monkeypatch, capsys):
    runs = itertools.count()

    def case(spoil):
        def results(backend, dtype):
            return {"a": np.ones(3), "b": np.ones(3) if dtype == np.float64 else spoil(np.ones(3))}

        return results

    cases = {
        "Right": case(lambda x: x),
        "Off": case(lambda x: 1.001 * x),
        "NaN": case(lambda x: x * np.nan),
        "Racy": case(lambda x: x + 1e-7 * next(runs)),
        "Broken": case(lambda x: x.reshape(2)),
    }
    monkeypatch.setattr(check, "_cases", lambda backend: cases)
    assert main(["check", "--backend", "numpy", "--dtype", "fp32"]) == 1
    report, error = capsys.readouterr()
    assert "Off, float32: b is off by 1.0e-03" in report
    assert "NaN, float32: b is off by inf" in report
    assert "Racy, float32: b has other bits on a second run" in report
    assert "Broken, float32: ValueError: cannot reshape" in report
    assert "Right, float32" not in report and "4 of the checks failed" in error


@pytest.mark.parametrize("dtype", ["float64", "int7"])
def test_a_type_that_it_cannot_check_is_refused(dtype, capsys):
    assert main(["check", "--backend", "numpy", "--dtype", dtype]) == 1
    assert dtype in capsys.readouterr().err
