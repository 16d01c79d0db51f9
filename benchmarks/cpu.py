"""Time the SYCL back end's CPU device against its peers on the same cores."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import harness, results
from .__main__ import print_case, print_table
from .inputs import Shape
from .plan import Case, Row, Settings, Side, faster, ours, peer

ADAM_VALUES = 50_000_000

_BATCH_SIZES = {"short": (16, 32, 64), "paragraphs": (1, 2, 4)}  # a peer's. They divide the sample's runs
_BFLOAT16 = "-bf16"


def _case(name: str, arguments: dict[str, object], row: Row) -> Case:
    sides = {
        "ours": Side(f"benchmarks.cpu_sides:our_{name.partition('-')[0]}", arguments),
        "pytorch": Side(f"benchmarks.cpu_sides:pytorch_{name.partition('-')[0]}", arguments, peer=True),
    }
    return Case(name, "cpu", sides, (row,), gigabytes=1)


def _speed_up(work: str, peer: str, target: float | None, fact: str = "ms") -> Row:
    return Row(work, fact, "ours", ("pytorch",), peer, "speed-up", at_least=target)


def _embed(texts: str, work: str, target: float, bfloat16: bool = False) -> Case:
    function, name = (
        ("sentence:embed_sample", "PyTorch") if bfloat16 else ("onnx_runtime:embed", "ONNX Runtime")
    )
    sizes = _BATCH_SIZES[texts]
    peers = {
        f"batch {size}": peer(function, texts=texts, size=size, is_reference=size == sizes[0])
        for size in sizes
    }
    our = ours("pipeline:embed_sample", texts=texts, dtype="bfloat16" if bfloat16 else "float32")
    row = faster(work, target, *peers, name=name)
    return Case(f"embed-{texts}" + _BFLOAT16 * bfloat16, "cpu", {"ours": our, **peers}, (row,), gigabytes=1)


def _usual_cases() -> list[str]:
    """Without bfloat16 instructions, PyTorch takes many times as long in that type."""
    has_bfloat16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return [case.name for case in CASES if has_bfloat16 or not case.name.endswith(_BFLOAT16)]


CASES = (
    _case("layer-short", {"shape": Shape(8, 128)}, _speed_up("Layer, 8 × 128", "PyTorch", 1.0)),
    _case("layer-long", {"shape": Shape(2, 512)}, _speed_up("Layer, 2 × 512", "PyTorch", 1.2)),
    _case("adam", {"size": ADAM_VALUES}, _speed_up("AdamW, 50M values", "PyTorch fused", 1.0)),
    Case(
        "workspace",
        "cpu",
        {str(n): Side("benchmarks.cpu_sides:workspace", {"shape": Shape(1, n)}) for n in (512, 4096)},
        (Row("Workspace, sequence 4096", "kept_mb", "4096", ("512",), "sequence 512", "ratio", at_most=8.5),),
        gigabytes=1,
    ),
    _embed("short", "Embedding short texts", 1.1),
    _embed("paragraphs", "Embedding paragraphs", 1.3),
    _embed("short", "Embedding short texts, bf16", 1.1, bfloat16=True),
    _embed("paragraphs", "Embedding paragraphs, bf16", 1.1, bfloat16=True),
    Case(
        "banking77",
        "cpu",
        {
            "ours": Side("benchmarks.ours.command:banking77"),
            "pytorch": Side("benchmarks.peers.transformers:banking77", peer=True),
        },
        (
            _speed_up("Banking77, one epoch", "Transformers", None, "seconds"),
            Row("Its test accuracy", "accuracy_percent", "ours", ("pytorch",), "Transformers", "difference"),
        ),
        gigabytes=1,
    ),
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a side failed or gave a wrong result. A missed target is only reported."""
    known = [case.name for case in CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"cases (default: all that suit this processor): {' '.join(known)}"
    )
    parser.add_argument("--data", type=Path, help="folder with banking77/ and wikitext2/")
    parser.add_argument("--models", type=Path, help="folder with all-MiniLM-L6-v2/")
    parser.add_argument("--smoke", action="store_true", help="toy sizes, to try the benchmarks themselves")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(known):
        parser.error(f"no case is called {', '.join(sorted(unknown))}; --help lists them")
    cases = [case for case in CASES if case.name in (options.names or _usual_cases())]
    settings = Settings(options.smoke, data=options.data, models=options.models, timeout=3600, cpu=True)

    print(f"{os.cpu_count()} cores, with a load of {os.getloadavg()[0]:.1f} at the start")
    start, measured = time.monotonic(), results.Results()
    for case, sides in harness.run(cases, settings, device_gigabytes=1):  # so one case at a time
        measured[case.name] = {"sides": sides}
        print_case(case, sides, time.monotonic() - start)
    print_table(results.figures(cases, measured))
    return int(any("error" in facts for case in measured.values() for facts in case["sides"].values()))


if __name__ == "__main__":
    sys.exit(main())
