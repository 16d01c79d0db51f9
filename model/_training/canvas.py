"""Drawing a run's pictures. Pillow does it in a tenth of the time that Matplotlib takes to be imported."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

BLUE, ORANGE = "#1f77b4", "#ff7f0e"
PANEL = 480, 350  # pixels

_AXES = 84, 30, 460, 300  # left, top, right and bottom in a panel
_SMOOTHING = 2  # curves are drawn this much larger, and then shrunk


@functools.cache
def font(size: int) -> Any:
    """Matplotlib's, which has most alphabets. Pillow's own has only English letters."""
    package = importlib.util.find_spec("matplotlib")
    folder = Path(package.origin).parent if package and package.origin else Path()
    try:
        return ImageFont.truetype(
            f"{folder}/mpl-data/fonts/ttf/DejaVuSans.ttf", size, layout_engine=ImageFont.Layout.BASIC
        )
    except OSError:
        return ImageFont.load_default(size)


def blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), "white")


def write(
    image: Image.Image,
    x: float,
    y: float,
    text: str,
    anchor: str = "mm",
    size: int = 13,
    colour: str = "black",
) -> None:
    """`anchor` is Pillow's: l, m or r, and then t, m or b."""
    ImageDraw.Draw(image).text((x, y), text, colour, font(size), anchor)


def write_upwards(image: Image.Image, x: int, y: int, text: str) -> None:
    """With its middle at the point."""
    label = blank(math.ceil(font(13).getlength(text)) + 2, 18)
    write(label, label.width / 2, 9, text)
    image.paste(label.rotate(90, expand=True), (x - 9, y - label.width // 2))


def save(image: Image.Image, path: Path) -> None:
    image.save(path, "PNG", compress_level=1)


class Series(NamedTuple):
    steps: ArrayLike
    values: ArrayLike
    colour: str = BLUE
    name: str = ""
    joined: bool = True
    dotted: bool = False


def chart(series: Sequence[Series], title: str, last_step: int, from_zero: bool = False) -> Image.Image:
    """A panel of values over steps."""
    left, top, right, bottom = _AXES
    values = np.concatenate([np.ravel(each.values) for each in series])
    x_range = _with_margins(0, last_step)
    y_range = (0, 1.1 * values.max() or 1) if from_zero else _with_margins(values.min(), values.max())

    def x_of(steps: ArrayLike) -> Any:
        return np.interp(np.asarray(steps, float), x_range, (left, right))

    def y_of(values: ArrayLike) -> Any:
        return np.interp(np.asarray(values, float), y_range, (bottom, top))

    large = blank(*(side * _SMOOTHING for side in PANEL))
    pen = ImageDraw.Draw(large)
    for each in series:
        points = (_SMOOTHING * np.column_stack([x_of(each.steps), y_of(each.values)])).tolist()
        if each.joined:
            pen.line(list(map(tuple, points)), each.colour, 3)
        for x, y in points if each.dotted or len(points) == 1 else ():
            pen.ellipse((x - 8, y - 8, x + 8, y + 8), each.colour)

    panel = large.reduce(_SMOOTHING)
    pen = ImageDraw.Draw(panel)
    pen.rectangle(_AXES, outline="black")
    for step in ticks(*x_range, least=1):
        pen.line((x := round(x_of(step)), bottom, x, bottom + 4), "black")
        write(panel, x, bottom + 14, f"{step:,.0f}")
    for value in ticks(*y_range):
        pen.line((left - 4, y := round(y_of(value)), left, y), "black")
        write(panel, left - 7, y, f"{value:,.8g}", "rm")
    write(panel, (left + right) / 2, bottom + 35, "step")
    write(panel, (left + right) / 2, top / 2, title)
    for row, each in enumerate(each for each in series if each.name):
        write(panel, right - 10, top + 14 + 18 * row, each.name, "rm", colour=each.colour)
    return panel


def _with_margins(low: float, high: float) -> tuple[float, float]:
    margin = max(0.05 * (high - low), 1e-3 * abs(high)) or 0.05
    return low - margin, high + margin


def ticks(low: float, high: float, least: float = 0) -> list[float]:
    """At most seven round numbers from `low` to `high`, at least `least` apart."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = max(next(power * n for n in (1, 2, 5, 10) if (high - low) / (power * n) < 7), least)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
