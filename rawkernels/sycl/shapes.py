"""Launch shapes, from the kind of device and its limits. sycl_src/team.hpp explains teams."""

from typing import Any, NamedTuple

from .._rounding import ceil_div


class Shapes(NamedTuple):
    target: str  # which build of the kernels
    team: int  # work-items in a team
    local_bytes: int  # a team's local memory
    span: int  # values of a flat array that a team takes
    column_span: int  # columns whose partial sums a team finishes
    least_run: int  # rows that a team takes at least,
    most_teams: int  # and more where there would be more teams than this
    tiles: tuple[int, ...]  # attention's tile sizes, best first
    resident_teams: int  # teams that keep the device busy, where each needs scratch of its own
    own_products: bool  # product.cpp takes the place of oneMKL in forward
    bfloat16_products: bool  # oneMKL takes bfloat16 operands as they are

    def run(self, rows: int) -> int:
        return max(self.least_run, ceil_div(rows, self.most_teams))


def cpu_shapes(device: Any, bfloat16_products: bool) -> Shapes:
    """Few, long pieces: enough to balance the cores, and each worth its scheduling."""
    return Shapes(
        target="cpu",
        team=1,
        local_bytes=device.local_mem_size,
        span=2**15,
        column_span=256,
        least_run=16,
        most_teams=256,
        tiles=(64, 32, 16),
        resident_teams=2 * device.max_compute_units,
        own_products="AMD" in device.name,  # the vendor that a device names is its driver's
        bfloat16_products=bfloat16_products,
    )


def gpu_shapes(device: Any) -> Shapes:
    """Many teams, in which neighbouring work-items touch neighbouring memory."""
    team = min(64, device.max_work_group_size)  # one work-item for each 4 × 4 block of a 32 × 32 tile
    return Shapes(
        target="gpu",
        team=team,
        local_bytes=device.local_mem_size,
        span=64 * team,
        column_span=4 * team,
        least_run=4,
        most_teams=1024,
        tiles=(32, 16),
        resident_teams=min(device.max_compute_units, 128),
        own_products=False,
        bfloat16_products=False,
    )
