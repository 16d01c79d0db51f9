"""The GPU benchmarks' harness, on stand-in sides and at toy size. Nothing here judges speed."""

import json
import pkgutil

import psutil
import pytest
from support.packages import needs

from benchmarks import __main__ as command
from benchmarks import harness, report, results
from benchmarks.cases import CASES
from benchmarks.plan import Case, Row, Settings, Side
from benchmarks.worker import Bench


def case_of(name, *acts):
    return Case(
        name, "test", {act: Side("support.benchmark_stand_in:stand_in", {"act": act}) for act in acts}, (), 1
    )


def test_a_failure_costs_only_its_own_side():
    [(_, sides)] = harness.run([case_of("mixed", "1", "2", "nan", "raise", "crash")], Settings(smoke=True), 1)
    assert "error" not in sides["1"]
    assert sides["1"]["things_per_second"] == pytest.approx(5e3 / sides["1"]["ms"])
    assert "wrong result" in sides["2"]["error"]
    assert "wrong result" in sides["nan"]["error"]
    assert "ValueError: no such kernel" in sides["raise"]["error"]
    assert "last words" in sides["crash"]["error"]
    assert "status 3" in sides["crash"]["error"]


def test_a_side_that_hangs_is_ended():
    [(_, sides)] = harness.run([case_of("stuck", "hang")], Settings(smoke=True, timeout=0.2), 1)
    assert "not ready after 0.2 s" in sides["hang"]["error"]


def test_other_cases_are_suspended_while_one_is_timed(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_count", lambda: 2)
    run = harness.run([case_of("stuck", "hang"), case_of("timed", "watch")], Settings(smoke=True), 2)
    _, sides = next(run)
    run.close()
    assert sides["watch"]["others"].count(psutil.STATUS_STOPPED) == 1


def test_a_row_takes_the_best_peer_and_needs_them_all():
    case = Case("c", "g", {}, (Row("work", against=("a", "b"), form="speed-up", at_least=1.6),), 1)

    def figure(**sides):
        return results.figures([case], {"c": {"sides": {"ours": {"ms": 2}, "a": {"ms": 4}} | sides}})[0]

    assert (figure(b={"ms": 3}).value, figure(b={"ms": 3}).met) == (1.5, False)
    assert (figure(b={"ms": 5}).value, figure(b={"ms": 5}).met) == (2, True)
    assert figure().value is None
    assert figure(b={"error": "crashed"}).value is None
    assert figure(b={"ms": 5}, ours={"ms": 2, "error": "wrong result"}).value is None


def test_rows_name_sides_that_exist():
    for case in CASES:
        assert {name for row in case.rows for name in (row.side, *row.against)} == set(case.sides), case.name


@pytest.mark.parametrize(
    "name",
    [
        "layer-uneven",
        "attention-base",
        "inference-single",
        "step-base",
        "step-embed",
        "adam-bert",
        "fp8-base",
    ],
)
def test_our_sides_pass_their_checks_at_toy_size(name, tmp_path):
    needs("torch")
    side = next(case for case in CASES if case.name == name).sides["ours"]
    bench = Bench(Settings(smoke=True), tmp_path, lambda state: None)
    pkgutil.resolve_name(side.function)(bench, **side.arguments).step()
    assert "error" not in bench.facts
    assert len(bench.facts["checks"]) >= 1


def test_the_command_merges_cases_and_the_report_renders_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "ENVIRONMENT", {})
    for name in ("layer-small", "adam-small"):
        assert command.main(["--smoke", "--ours-only", "--out", str(tmp_path), name]) == 0
    assert "≥ 20×" in capsys.readouterr().out
    measured = json.loads((tmp_path / "smoke.json").read_text())
    assert set(measured) == {"layer-small", "adam-small"}

    measured["adam-small"]["sides"] = {"ours": {"ms": 0.2}, "fused": {"ms": 5}}
    (tmp_path / "smoke.json").write_text(json.dumps(measured))
    page = tmp_path / "page.md"
    words = [str(tmp_path / "smoke.json"), "--recorded", str(tmp_path / "all.json"), "--page", str(page)]
    layer, adam = (f"{report.START.format(group)}\nstale\n{report.END}\n" for group in ("layer", "adam"))
    page.write_text(layer)
    with pytest.raises(SystemExit):
        report.main(words)
    assert "results: adam" in capsys.readouterr().err
    page.write_text(f"before\n{layer}between\n{adam}after\n")
    report.main(words)
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n") and text.endswith("after\n") and "stale" not in text
    assert "| 0.2 ms | 5 ms, PyTorch fused | 25× |\n" in text.split("between")[1]
    assert "25×" in (tmp_path / report.CHART).read_text(encoding="utf-8")


def test_the_report_shows_both_curves_or_none(tmp_path):
    chart = tmp_path / report.CURVES_CHART
    sides = {"bf16": {"curve": [[500, 7.0], [1000, 6.25]]}, "ours": {"curve": [[500, 7.5], [1000, 6.3]]}}
    for broken in {}, {"fp8-wikitext2": {"sides": sides | {"ours": sides["ours"] | {"error": "crashed"}}}}:
        assert "not been measured" in report.curves(broken, chart) and not chart.exists()
    text = report.curves({"fp8-wikitext2": {"sides": sides}}, chart)
    assert f"({chart.name})" in text and text.endswith("| bf16 | 7.000 | 6.250 |\n| FP8 | 7.500 | 6.300 |")
    assert all(name in chart.read_text(encoding="utf-8") for name in ("bf16", "FP8"))


@pytest.mark.parametrize("words", [["no-such-case"], ["--no-check"]])
def test_bad_arguments_are_refused(words, capsys):
    with pytest.raises(SystemExit):
        command.main(words)
    assert words[0] in capsys.readouterr().err.splitlines()[-1]


def test_rounding_does_not_hide_a_miss():
    row = Row("work", against=("peer",), against_name="peer", form="speed-up", at_least=1.4)
    assert results.Figure(row, 1.0, 1.3996).cells()[3:] == ("1.3996×", "≥ 1.4×", "no")
    assert results.Figure(row, 1.0, 1.4004).cells()[3:] == ("1.4×", "≥ 1.4×", "yes")
