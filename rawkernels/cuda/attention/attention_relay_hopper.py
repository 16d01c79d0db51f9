"""When attention_relay_hopper.cu runs, and its `struct Relay`."""

from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..device import HOPPER, Properties
from .attention_launch import slots
from .attention_tile import JOINT_HEAD, KEY_BLOCK, accumulator_width

_SHORTEST = 2048  # from which five products save more than the two small kernels cost
_STEP = 64
_LEAD = 8  # steps by which a tile starts after the one before it. More would only crowd L2
_LINE = 128  # bytes, which a counter has to itself


def pays(properties: Properties, extent: Extent) -> bool:
    """For heads that are not grouped, without a window or a bias by distance."""
    suits = extent.dtype.itemsize == 2 and extent.head <= JOINT_HEAD and extent.head % 8 == 0
    return properties.family == HOPPER and suits and extent.max_length >= _SHORTEST


def _sums_size(extent: Extent) -> int:
    count = extent.heads * slots(extent.tokens, extent.sequences, KEY_BLOCK) * KEY_BLOCK // 16
    return count * (4 * 16 * accumulator_width(extent.dtype, extent.head) + _LINE)


def scratch_size(properties: Properties, extent: Extent) -> int:
    return _sums_size(extent) + _LINE if pays(properties, extent) else 0


def fields(block: Block, extent: Extent) -> tuple[int, int, int]:
    start = block.take(scratch_size(block.properties, extent))
    band = ceil_div(_LEAD * block.properties.multiprocessors, ceil_div(extent.max_length, _STEP))
    return start, start + _sums_size(extent), band
