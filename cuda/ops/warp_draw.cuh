// A warp draws one of many directions by weight, and stores none of the weights.
//
// Each lane sums some of the directions, and a lane is drawn. Those are dealt out to all lanes, and so on until
// one direction is left. Only a lane whose sum is positive can be drawn, so no rounding leads to a weight of zero.
#pragma once
#include "ops/arrays.cuh"
#include "warp.cuh"
#include "math/random.cuh"

// A field of weights, (x, y, z, direction). Strides count elements.
struct FieldLayout {
  i64 extents[3], directions;
  i64 strides[3], direction_stride;

  __device__ __forceinline__ bool holds(const i64 (&voxel)[3]) const {
    return (u64)voxel[0] < (u64)extents[0] && (u64)voxel[1] < (u64)extents[1] && (u64)voxel[2] < (u64)extents[2];
  }

  __device__ __forceinline__ i64 offset(const i64 (&voxel)[3]) const {
    return voxel[0] * strides[0] + voxel[1] * strides[1] + voxel[2] * strides[2];
  }

  // The voxel's place in C order.
  __device__ __forceinline__ i64 number(const i64 (&voxel)[3]) const {
    return (voxel[0] * extents[1] + voxel[1]) * extents[2] + voxel[2];
  }
};

// What a draw gives in place of a direction.
constexpr int NO_WEIGHT = -1, NOT_FINITE = -2;

// One walker's random words, one at a time. All lanes hold the same.
struct WalkerWords {
  Stream stream;
  Words words = {};
  int left = 0;

  __device__ WalkerWords(i64 walker, u64 key) : stream{{0, (u32)walker, (u32)(walker >> 32), 0}, key} {}

  __device__ __forceinline__ u32 next() {
    if (left == 0) words = stream.next(), left = 4;
    const u32 word = words.x;
    words = {words.y, words.z, words.w, 0};
    --left;
    return word;
  }
};

// The lanes' weights, with their running sum. Every lane calls each function.
template <class Real>
struct LaneWeights {
  Real own, running, total;

  __device__ __forceinline__ explicit LaneWeights(Real weight)
      : own(weight), running(warp_scan(weight)), total(of_last_lane(running)) {}

  // A lane of positive weight, whatever the word; NO_WEIGHT if there is none.
  __device__ __forceinline__ int pick(u32 word) const {
    const Real goal = (Real)word * (Real)0x1p-32 * total;
    const u32 positive = __ballot_sync(ALL_LANES, own > 0);
    const u32 past_goal = __ballot_sync(ALL_LANES, running > goal) & positive;
    return past_goal ? __ffs(past_goal) - 1 : 31 - __clz(positive);
  }
};

// A direction below `directions`, or NO_WEIGHT. Runs of RUN directions are dealt to the lanes in turn, and `sums`
// holds each lane's sum of `weight(direction)` over its runs. Every lane calls it, and gets the result.
template <int RUN, class Real, class Weight>
__device__ __forceinline__ int draw_direction(LaneWeights<Real> sums, Weight weight, u32 directions,
                                              WalkerWords& words) {
  const int owner = sums.pick(words.next());
  if (owner == NO_WEIGHT) return NO_WEIGHT;
  const auto direction = [owner](u64 item) { return (item / RUN * 32 + owner) * RUN + item % RUN; };
  u64 first = 0;  // the owner's items that are still in the draw are first, first + apart, ...
  for (u64 apart = 1; direction(first + apart) < directions; apart *= 32) {
    Real sum = 0;
#pragma unroll 1
    for (u64 item = first + lane_index() * apart; direction(item) < directions; item += 32 * apart)
      sum += weight(direction(item));
    const int lane = LaneWeights<Real>(sum).pick(words.next());
    if (lane == NO_WEIGHT) return NO_WEIGHT;
    first += lane * apart;
  }
  return direction(first);
}
