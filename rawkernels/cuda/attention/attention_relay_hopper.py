"""When attention_relay_hopper.cu runs, and its `struct Relay`."""

from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..device import HOPPER, Properties
from .attention_launch import slots
from .attention_tile import JOINT_HEAD, KEY_BLOCK, NO_WINDOW, Features, accumulator_width

_SHORTEST = 4096  # from which five products save more than the two small kernels cost
_LEAD = 12  # steps by which a tile starts after the one before it: three turns. More would only crowd L2
_MOST_PARTS, _PART_COST = 8, 3  # of a tile that is cut; the steps' time that each loses at its ends
_LINE = 128  # bytes, which a counter has to itself


def _may_run(properties: Properties, extent: Extent) -> bool:
    suits = extent.dtype.itemsize == 2 and extent.head <= JOINT_HEAD and extent.head % 8 == 0
    return properties.family == HOPPER and suits and extent.max_length >= _SHORTEST


def fits(properties: Properties, features: Features, extent: Extent) -> bool:
    plain = features.group == 1 and features.window == NO_WINDOW and not features.distance_bias
    return plain and _may_run(properties, extent)


def pays(features: Features, extent: Extent, any_order: bool) -> bool:
    """Dropout leaves the keys' warps little time to hand ds over, so most of the gain is then lost."""
    mean = extent.tokens / extent.sequences
    return any_order and mean >= 2 * _SHORTEST if features.dropout else mean >= _SHORTEST


def _tile_size(extent: Extent) -> int:
    """Of the `Sums` of a tile's rows."""
    return KEY_BLOCK // 16 * (4 * 16 * accumulator_width(extent.dtype, extent.head) + _LINE)


def _sizes(properties: Properties, extent: Extent) -> tuple[int, int, int]:
    """Of the arrays of `struct Relay`. Fewer tiles are cut than there are blocks."""
    tiles = extent.heads * slots(extent.tokens, extent.sequences, KEY_BLOCK)
    return tiles * _tile_size(extent), 2 * properties.multiprocessors * _tile_size(extent), _LINE


def scratch_size(properties: Properties, extent: Extent) -> int:
    return sum(_sizes(properties, extent)) if _may_run(properties, extent) else 0


def _parts(tiles: int, blocks: int, steps: int) -> int:
    """Into how many to cut each of the last round's `tiles`, so that it ends soonest."""
    return min(
        range(1, _MOST_PARTS + 1), key=lambda n: ceil_div(tiles * n, blocks) * (steps / n + _PART_COST)
    )


def fields(block: Block, extent: Extent, step: int, any_order: bool) -> tuple[int, ...]:
    blocks, steps = block.properties.multiprocessors, ceil_div(extent.max_length, step)
    tiles = extent.sequences * extent.heads * ceil_div(extent.max_length, KEY_BLOCK)
    parts = _parts(tiles % blocks, blocks, steps) if any_order else 1
    whole = tiles - tiles % blocks if parts > 1 else tiles
    sums, cut_tiles, _ = sizes = _sizes(block.properties, extent)
    start = block.take(sum(sizes))
    band = 1 if any_order else ceil_div(_LEAD * blocks, steps)  # the fewer heads at once, the less of L2
    return start, start + sums, start + sums + cut_tiles, band, whole, parts
