"""When attention_relay_hopper.cu runs, and its `struct Relay`."""

from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..device import HOPPER, Properties
from .attention_launch import slots
from .attention_tile import JOINT_HEAD, KEY_BLOCK, NO_WINDOW, Features, accumulator_width

_SHORTEST = 4096  # from which five products save more than the two small kernels cost
_LEAD = 12  # steps by which a tile starts after the one before it: three turns. More would only crowd L2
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


def _sums_size(extent: Extent) -> int:
    count = extent.heads * slots(extent.tokens, extent.sequences, KEY_BLOCK) * KEY_BLOCK // 16
    return count * (4 * 16 * accumulator_width(extent.dtype, extent.head) + _LINE)


def scratch_size(properties: Properties, extent: Extent) -> int:
    return _sums_size(extent) + _LINE if _may_run(properties, extent) else 0


def fields(block: Block, extent: Extent, step: int) -> tuple[int, int, int]:
    start = block.take(scratch_size(block.properties, extent))
    band = ceil_div(_LEAD * block.properties.multiprocessors, ceil_div(extent.max_length, step))
    return start, start + _sums_size(extent), band
