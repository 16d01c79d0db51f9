"""What a benchmark is made of: a case has sides, which are timed together, and rows, which compare them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Settings:
    """What the command line decides for every side."""

    smoke: bool = False  # toy sizes on the CPU, which exercise the code and measure nothing
    ours_only: bool = False
    check: bool = True
    data: Path | None = None
    models: Path | None = None
    timeout: float = 240  # seconds for one side to prepare, or to answer one request
    cpu: bool = False  # real sizes in fp32 on the CPU, for `benchmarks.cpu`
    before: Path | None = None  # an older checkout, to compare with


@dataclass(frozen=True)
class Side:
    """One program under test. It gets a process of its own."""

    function: str  # "module:name"; called with a `Bench` and `arguments`, it returns a `Loop` or a `Job`
    arguments: Mapping[str, Any] = field(default_factory=dict)
    peer: bool = False
    cores: int = 1  # how many its compiler may keep busy


@dataclass(frozen=True)
class Row:
    """One line of the table: a fact about one side, alone or against the least of some other sides."""

    work: str
    fact: str = "ms"
    side: str = "ours"
    against: tuple[str, ...] = ()
    against_name: str = ""
    #: "speed-up" is theirs / ours, "ratio" is ours / theirs, and "difference" is ours - theirs.
    form: Literal["value", "speed-up", "ratio", "difference"] = "value"
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    sides: Mapping[str, Side]
    rows: tuple[Row, ...]
    gigabytes: int  # of device memory, for all its sides and their checks at once
    prepare_seconds: int = 20  # a guess; slow cases start first
    sustain_seconds: float = 0  # if set, our side and the fastest peer also run for this long


def ours(function: str, **arguments: Any) -> Side:
    return Side(f"{__package__}.ours.{function}", arguments)


def peer(function: str, cores: int = 1, **arguments: Any) -> Side:
    return Side(f"{__package__}.peers.{function}", arguments, peer=True, cores=cores)


def faster(work: str, target: float, *sides: str, name: str = "best PyTorch", **options: Any) -> Row:
    return Row(work, against=sides, against_name=name, form="speed-up", at_least=target, **options)
