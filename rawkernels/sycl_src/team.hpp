// How kernels divide their work.
//
// Every source is built twice. A kernel gives each work-group, its team, a piece such as a run of rows.
// On a GPU the team's work-items take interleaved vectors of that piece. On a CPU a team is a single
// work-item, so that barriers and reductions vanish and a core runs plain loops over wide vectors.
// Nothing depends on the team's size or on sub-groups.
#pragma once

#include <cstdint>
#include <sycl/sycl.hpp>

namespace oneapi = sycl::ext::oneapi;

#define INLINE inline __attribute__((always_inline))
#define KERNEL_1D extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::nd_range_kernel<1>))

using Index = std::int64_t;  // also the type of every whole-number argument

#if FOR_GPU
#define KERNEL KERNEL_1D void
#define SHARED INLINE     // inlined, so that the compiler knows which memory each pointer is in
constexpr int WIDTH = 4;  // values in a work-item's vector

INLINE auto team() { return oneapi::this_work_item::get_work_group<1>(); }
INLINE int lane() { return team().get_local_linear_id(); }
INLINE int lanes() { return team().get_local_linear_range(); }
INLINE float team_sum(float x) { return sycl::reduce_over_group(team(), x, sycl::plus<float>()); }
INLINE float team_max(float x) { return sycl::reduce_over_group(team(), x, sycl::maximum<float>()); }
INLINE void team_barrier() { sycl::group_barrier(team()); }
#else
#define KERNEL KERNEL_1D SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((oneapi::experimental::work_group_size<1>)) void
#define SHARED __attribute__((noinline))  // one copy, because the driver compiles anew in every process
constexpr int WIDTH = 8;

constexpr int lane() { return 0; }
constexpr int lanes() { return 1; }
INLINE float team_sum(float x) { return x; }
INLINE float team_max(float x) { return x; }
INLINE void team_barrier() {}
#endif

INLINE Index team_index() { return oneapi::this_work_item::get_nd_item<1>().get_group(0); }
INLINE Index team_count() { return oneapi::this_work_item::get_nd_item<1>().get_group_range(0); }

template <class T> constexpr T least(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T divide_up(T a, T b) { return (a + b - 1) / b; }

// first, first + step, ... below `last`, for a range-based loop.
template <class T> struct Range {
    T first, last, step;

    INLINE Range begin() const { return *this; }
    INLINE T end() const { return last; }
    INLINE bool operator!=(T limit) const { return first < limit; }
    INLINE void operator++() { first += step; }
    INLINE T operator*() const { return first; }
};

// This work-item's share of `count` items.
template <class T> INLINE Range<T> my_items(T count) { return {lane(), count, lanes()}; }

// Where this work-item's vectors start among `count` values.
template <class T> INLINE Range<T> my_vectors(T count) { return {WIDTH * lane(), count, WIDTH * lanes()}; }

// This team's share of `count` tasks, when there may be fewer teams than tasks.
INLINE Range<Index> team_tasks(Index count) { return {team_index(), count, team_count()}; }

// A matrix of which each team takes `run` consecutive rows.
struct Rows {
    Index count, columns, run;

    INLINE Range<Index> of_team() const {
        return {team_index() * run, least(count, (team_index() + 1) * run), 1};
    }
};
