// Finds a tile's ancestors on a ladder. In an ordered scheme they nearly all lie in two or three neighbouring tiles,
// which mark the places that they own. Those past 32 tiles are found one by one, so no weights make a step slow.
#pragma once
#include "filter/tiled/cdf.cuh"
#include "filter/offspring_scatter.cuh"

constexpr int PANES_AT_ONCE = 2;

// Both saturate.
__device__ __forceinline__ u32 reach_of(float units) { return __float2uint_rz(units); }
__device__ __forceinline__ u64 reach_of(double units) { return __double2ull_rz(units); }

// An old tile, as seen from a new one whose first place is at the position `origin`. Each lane holds one.
struct Pane {
  real start, width;
  Count limit;  // where the next pane starts, to the bit

  __device__ __forceinline__ Pane(const Job& job, Bracket tile, u64 origin) {
    constexpr Count FULL = Count(TILE) << POINT;
    const real per_position = job.sizes.particles * real(Count(1) << POINT) * real(0x1p-63);
    start = (real)(i64)(tile.begin - origin) * per_position;
    width = (real)(tile.end - tile.begin) * per_position;
    limit = tile.end == WHOLE ? FULL : min(reach_of((real)(i64)(tile.end - origin) * per_position), FULL);
  }

  // Marks for the pane of one lane, whose first particle is `first`. All lanes call it.
  __device__ __forceinline__ void mark(Marker marker, int lane, int first, const Fractions& fractions) const {
    const real from = __shfl_sync(ALL_LANES, start, lane), across = __shfl_sync(ALL_LANES, width, lane);
    const Count most = __shfl_sync(ALL_LANES, limit, lane);
    marker.mark(first + threadIdx.x * ITEMS, [&](int i) { return min(reach_of(fma(fractions.at(i), across, from)), most); });
  }
};

// Every thread calls it. Barriers as for `Marks`, of which the last is the caller's.
__device__ __forceinline__ void find_in_order(Ladder ladder, const u64* ends, Marks& marks, Spot spot,
                                              const Targets& targets, int (&ancestors)[ITEMS]) {
  const u64 origin = min((u32)spot.first * targets.spacing, WHOLE - 1);
  const Bracket nearest = ladder.bracket<true>(ends, origin), own = ladder.along_lanes(ends, nearest);
  const Pane pane(ladder.job, own, origin);
  const Marker marker(marks, targets);
  const u32 through = marker.places_within(pane.limit), before = __shfl_up_sync(ALL_LANES, through, 1);
  u32 owning = __ballot_sync(ALL_LANES, through > (lane_index() ? before : 0));
#pragma unroll 1
  while (owning) {
    Fractions fractions[PANES_AT_ONCE] = {};  // read together, so that their waits overlap
    u32 unread = owning;
#pragma unroll
    for (int p = 0; p < PANES_AT_ONCE; ++p, unread &= unread - 1)
      if (unread) fractions[p] = ladder.read_cdf(nearest.index + __ffs(unread) - 1);
#pragma unroll
    for (int p = 0; p < PANES_AT_ONCE; ++p, owning &= owning - 1)
      if (owning) pane.mark(marker, __ffs(owning) - 1, (nearest.index + __ffs(owning) - 1) * TILE, fractions[p]);
  }
  __syncthreads();
  marks.collect(ancestors);
  const u32 marked = __shfl_sync(ALL_LANES, through, 31);
  if (agreed(marked >= TILE)) return;

  // One copy of the search serves all the items, since it is seldom needed.
  const u64 past = __shfl_sync(ALL_LANES, own.end, 31);
#pragma unroll 1
  for (int i = 0; i < ITEMS; ++i)
    if (spot.holds(i) && place(i) >= marked) set_item(ancestors, i, ladder.find(ends, max(targets.position(i, spot.index(i)), past)));
}

// As `find_in_order`, for any scheme. `ends` are the segments' rungs: that of `ladder` and, for residual resampling,
// that of the set after it.
__device__ __forceinline__ void find_ancestors(Ladder ladder, const u64 (*ends)[MOST_PARTS], Marks& marks, Spot spot,
                                               const Targets& targets, int (&ancestors)[ITEMS]) {
  if constexpr (ORDERED) {
    find_in_order(ladder, ends[0], marks, spot, targets, ancestors);
  } else {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const int index = spot.nearest(i), remainder = targets.is_remainder(index);
      ancestors[i] = Ladder{ladder.job, ladder.team, ladder.set + remainder}.find(ends[remainder], targets.position(i, index));
    }
  }
}
