// float64 sums over pairs of points: those of a thread, of a block and of the grid, each in a fixed order.
#pragma once
#include "ops/arrays.cuh"
#include "warp.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Sums over pairs of D-dimensional points. With CENTER they are taken about an origin, which is one of the pairs, so
// that nothing cancels far from zero (Chan, Golub and LeVeque 1983).
template <int D, bool CENTER>
struct Moments {
  static constexpr int SOURCE = D * D, TARGET = SOURCE + D, COUNT = TARGET + D, SQUARES = COUNT + 1;
  static constexpr int SUMS = CENTER ? SQUARES + 1 : D * D, ORIGIN = SUMS, SIZE = CENTER ? ORIGIN + 2 * D : SUMS;
  double values[SIZE];  // the products come first

  // `pair` holds the source point, then the target point.
  __device__ __forceinline__ void add_pair(double (&pair)[2 * D], double distance) {
    if constexpr (CENTER) {
#pragma unroll
      for (int k = 0; k < 2 * D; ++k) {
        if (values[COUNT] == 0) values[ORIGIN + k] = pair[k];
        pair[k] -= values[ORIGIN + k];
        values[SOURCE + k] += pair[k];
      }
      values[COUNT] += 1;
      values[SQUARES] += distance * distance;
    }
#pragma unroll
    for (int k = 0; k < D * D; ++k) values[k] += pair[k / D] * pair[D + k % D];
  }

  __device__ __forceinline__ void move_origin(const double* origin) {
    double shift[2 * D];
#pragma unroll
    for (int k = 0; k < 2 * D; ++k) {
      shift[k] = values[COUNT] > 0 ? values[ORIGIN + k] - origin[k] : 0;
      values[ORIGIN + k] = origin[k];
    }
#pragma unroll
    for (int k = 0; k < D * D; ++k) {
      const double across = shift[k / D], down = shift[D + k % D];
      values[k] += across * (values[TARGET + k % D] + values[COUNT] * down) + values[SOURCE + k / D] * down;
    }
#pragma unroll
    for (int k = 0; k < 2 * D; ++k) values[SOURCE + k] += values[COUNT] * shift[k];
  }

  __device__ __forceinline__ void add(Moments& other) {
    if constexpr (CENTER) {
      if (other.values[COUNT] > 0) move_origin(other.values + ORIGIN);
    }
#pragma unroll
    for (int k = 0; k < SUMS; ++k) values[k] += other.values[k];
  }

  // Moves every thread to the origin of the first that has a pair. Every thread calls it.
  __device__ __forceinline__ void agree_on_origin() {
    __shared__ u32 leader;
    __shared__ double origin[2 * D];
    if (threadIdx.x == 0) leader = THREADS - 1;
    __syncthreads();
    if (values[COUNT] > 0) atomicMin(&leader, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == leader)
#pragma unroll
      for (int k = 0; k < 2 * D; ++k) origin[k] = values[ORIGIN + k];
    __syncthreads();
    move_origin(origin);
  }

  // Writes the block's total to `total`. Every thread calls it; a barrier must follow before it is called again.
  __device__ __forceinline__ void sum_over_block(double* total) {
    __shared__ double of_warp[WARPS][SUMS];
    if constexpr (CENTER) agree_on_origin();
    warp_sums<SUMS>([&](int k) { return values[k]; }, 1.0, of_warp[warp_index()]);
    __syncthreads();
    if (threadIdx.x < SUMS) {
      double sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) sum += of_warp[warp][threadIdx.x];
      total[threadIdx.x] = sum;
    }
    if (threadIdx.x == 0)
#pragma unroll
      for (int k = SUMS; k < SIZE; ++k) total[k] = values[k];
  }

  // Entry k of the result: the matrix and then, with CENTER, both means, the count and the sum of squared distances.
  static __device__ __forceinline__ double result(const double* total, int k) {
    if constexpr (CENTER) {
      const double count = max(total[COUNT], 1.0);
      if (k < SOURCE) return total[k] - total[SOURCE + k / D] * total[TARGET + k % D] / count;
      if (k < COUNT) return total[ORIGIN + k - SOURCE] + total[k] / count;
    }
    return total[k];
  }
};

// Whether this block is the last to get here; if so, it sees what the others wrote. Every thread calls it.
// `arrived` starts at zero, and is left so.
__device__ __forceinline__ bool last_to_arrive(u32* arrived) {
  __shared__ bool last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

// Adds up the blocks' totals, and writes the result. Every thread of one block calls it.
template <class Sums, class T>
__device__ __forceinline__ void finish(const double* of_block, T* out) {
  Sums sums = {};
  for (int block = threadIdx.x; block < gridDim.x; block += THREADS) {
    Sums other;
#pragma unroll
    for (int k = 0; k < Sums::SIZE; ++k) other.values[k] = __ldcg(of_block + block * Sums::SIZE + k);
    sums.add(other);
  }
  __shared__ double total[Sums::SIZE];
  sums.sum_over_block(total);
  __syncthreads();
  if (threadIdx.x < Sums::SUMS) out[threadIdx.x] = narrow<T>(Sums::result(total, threadIdx.x));
}
