// Sums of integer weights over a warp. Unlike floats, they give the same bits however the work is divided.
// All 32 threads of the warp call each function. No barrier.
#pragma once
#include "math/random.cuh"

// The sum over this lane and those before it.
__device__ __forceinline__ u64 ticks_through_lane(u64 ticks) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u64 earlier = __shfl_up_sync(0xffffffffu, ticks, distance);
    if (threadIdx.x % 32 >= distance) ticks += earlier;
  }
  return ticks;
}

// What the last lane holds: after `ticks_through_lane`, the warp's total.
__device__ __forceinline__ u64 ticks_of_last_lane(u64 ticks) { return __shfl_sync(0xffffffffu, ticks, 31); }
