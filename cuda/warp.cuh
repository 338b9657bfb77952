// Reductions and scans in a warp. All 32 lanes call each together, and none needs a barrier.
// With WIDTH under 32, each group of WIDTH lanes must hold the same values.
#pragma once
#include "math/types.cuh"

constexpr u32 ALL_LANES = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }

// A condition that is the same in all lanes. The vote tells the compiler so, and what the branch governs can then stay
// in the registers that a warp shares.
__device__ __forceinline__ bool warp_uniform(bool condition) { return __any_sync(ALL_LANES, condition); }

// The sum over the warp. Every lane gets the same bits.
template <int WIDTH = 32, class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int offset = WIDTH / 2; offset; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
  return value;
}

// The warp's values, combined two by two. Every lane gets the first lane's bits.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int offset = 16; offset; offset /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, +value, offset));
  return __shfl_sync(ALL_LANES, +value, 0);
}

// The largest value in the warp, in every lane. None may be NaN.
template <int WIDTH = 32, class T>
__device__ __forceinline__ T warp_max(T value) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4) {
    // Flipping a negative float's lower bits makes the order of the integers that of the floats.
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    return __int_as_float(flip(__reduce_max_sync(ALL_LANES, flip(__float_as_int(value)))));
  }
#endif
#pragma unroll
  for (int offset = WIDTH / 2; offset; offset /= 2) {
    const T other = __shfl_xor_sync(ALL_LANES, value, offset);
    value = other > value ? other : value;
  }
  return value;
}

// An inclusive scan: the sum over the caller's lane and those before it.
template <int WIDTH = 32, class T>
__device__ __forceinline__ T warp_scan(T value) {
#pragma unroll
  for (int offset = 1; offset < WIDTH; offset *= 2) {
    const T below = __shfl_up_sync(ALL_LANES, value, offset, WIDTH);
    if (lane_index() % WIDTH >= offset) value += below;
  }
  return value;
}

// What the last lane holds: after `warp_scan`, the total.
template <class T>
__device__ __forceinline__ T of_last_lane(T value) { return __shfl_sync(ALL_LANES, value, 31); }

// Turns COUNT consecutive values of each lane into running sums over the warp, and returns the total.
template <int COUNT, class T>
__device__ __forceinline__ T warp_scan_items(T (&values)[COUNT]) {
#pragma unroll
  for (int k = 1; k < COUNT; ++k) values[k] += values[k - 1];
  const T through = warp_scan(values[COUNT - 1]), before = through - values[COUNT - 1];
#pragma unroll
  for (int k = 0; k < COUNT; ++k) values[k] += before;
  return of_last_lane(through);
}

// out[k] = factor * the warp's sum of term(k), for k < COUNT. At each round a lane hands half of its
// columns to its partner, so eight sums take nine shuffles, not forty. Readers of `out` need __syncwarp.
// UNROLLED such batches are written out.
template <int COUNT, int UNROLLED = COUNT, class T, class Term>
__device__ __forceinline__ void warp_sums(Term term, T factor, T* out) {
  constexpr int BATCH = COUNT > 4 ? 8 : COUNT > 2 ? 4 : COUNT, SHARING = 32 / BATCH;
#pragma unroll UNROLLED
  for (int first = 0; first < COUNT; first += BATCH) {
    T sums[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) sums[k] = first + k < COUNT ? term(first + k) : T(0);
#pragma unroll
    for (int half = BATCH / 2; half; half /= 2) {
      const bool upper = lane_index() & half * SHARING;
#pragma unroll
      for (int k = 0; k < BATCH / 2; ++k) {
        if (k >= half) continue;
        const T kept = upper ? sums[k + half] : sums[k], handed = upper ? sums[k] : sums[k + half];
        sums[k] = kept + __shfl_xor_sync(ALL_LANES, handed, half * SHARING);
      }
    }
    const T sum = warp_sum<SHARING>(sums[0]);
    const int column = first + lane_index() / SHARING;
    if (lane_index() % SHARING == 0 && column < COUNT) out[column] = sum * factor;
  }
}
