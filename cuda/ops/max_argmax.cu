// The largest value along an axis and its index, in one pass.
//
// Candidates are in a total order (value, then index), so no launch shape can change the winner. A long axis is cut
// into chunks, one for each blockIdx.y; a second launch of `max_along_rows` then reduces the chunks' winners.
#include "ops/arrays.cuh"

constexpr int THREADS = 256;

struct Half {
  unsigned short bits;

  Half() = default;
  __device__ explicit Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
};

template <class T>
__device__ __forceinline__ T number(T value) { return value; }

__device__ __forceinline__ float number(Half half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
  return value;
}

template <class T>
__device__ __forceinline__ T lowest() {
  if (number(T(0.5f)) != 0) return T(-infinity());
  return number(T(-1)) > 0 ? T(0) : T(~0ull << (8 * sizeof(T) - 1));
}

// NumPy's order: NaN beats every number, and ties with NaN.
template <class T>
__device__ __forceinline__ bool beats(T a, T b) {
  return not_at_most(number(a), number(b)) & (number(b) == number(b));
}

// The winner so far; its index counts from the start of the chunk. LAST says which of two equal values wins.
template <class T, bool LAST>
struct Best {
  T value;
  int index;

  // Either loses to a real candidate, or equals the winner.
  static __device__ __forceinline__ Best none() { return {lowest<T>(), 0}; }

  // Candidates must come in the order of their indices.
  __device__ __forceinline__ void meet_next(T candidate, int at) {
    if (LAST ? !beats(value, candidate) : beats(candidate, value)) *this = {candidate, at};
  }

  __device__ __forceinline__ void meet(Best other) {
    const bool wins_ties = LAST ? other.index > index : other.index < index;
    if (wins_ties ? !beats(value, other.value) : beats(other.value, value)) *this = other;
  }
};

// The best of `slots` threads (a power of two) that lie `spacing` apart in the block; slot 0 gets it.
// Every thread of the block calls it.
template <class Candidate>
__device__ __forceinline__ Candidate best_of_slots(Candidate best, int slot, int slots, int spacing) {
  __shared__ Candidate offered[THREADS];
  if (slots == 1) return best;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int half = slots / 2; half > 0; half /= 2) {
    if (slot >= half && slot < 2 * half) offered[thread] = best;
    __syncthreads();
    if (slot < half) best.meet(offered[thread + half * spacing]);
  }
  __syncthreads();
  return best;
}

// The outputs form an (outer, inner) grid. Strides count elements.
struct Layout {
  i64 outputs, inner, outer_stride, inner_stride;
  i64 length, stride, chunk;  // of the reduced axis

  __device__ __forceinline__ i64 chunk_start() const { return blockIdx.y * chunk; }

  __device__ __forceinline__ int chunk_length(i64 output) const {
    return output < outputs ? (int)min(chunk, length - chunk_start()) : 0;
  }

  __device__ __forceinline__ i64 offset(i64 output) const {
    const i64 outer = inner == outputs ? 0 : output / inner;
    return outer * outer_stride + (output - outer * inner) * inner_stride + chunk_start() * stride;
  }
};

// Results are (outputs, chunks). With no `indices`, each value is followed by its index as a T.
template <class T>
__device__ __forceinline__ void write(T* values, i64* indices, i64 output, T value, i64 index) {
  const i64 at = output * gridDim.y + blockIdx.y;
  if (indices) {
    values[at] = value;
    indices[at] = index;
  } else {
    values[2 * at] = value;
    values[2 * at + 1] = T(index);
  }
}

// For an axis of stride 1. A block is (threads along a row, rows). `origins`, if given, holds the index that each
// element of x stands for.
template <class T, bool LAST>
__global__ void __launch_bounds__(THREADS)
    max_along_rows(const T* __restrict__ x, Layout layout, T* values, i64* indices, const i64* origins) {
  constexpr int WIDTH = 16 / sizeof(T), IN_FLIGHT = 4;
  const int slot = threadIdx.x, slots = blockDim.x;
  const i64 output = (i64)blockIdx.x * blockDim.y + threadIdx.y;
  const T* row = x + layout.offset(output);
  const int length = layout.chunk_length(output);
  const int head = min(length, (int)(-(i64)row & 15) / (int)sizeof(T));
  const int tail = head + (length - head) / WIDTH * WIDTH;

  auto best = Best<T, LAST>::none();
#pragma unroll 1
  for (int at = slot; at < head; at += slots) best.meet_next(row[at], at);
#pragma unroll 1
  for (int first = head + slot * WIDTH; first < tail; first += IN_FLIGHT * slots * WIDTH) {
    Packed<T, WIDTH> packs[IN_FLIGHT];
#pragma unroll
    for (int p = 0, at = first; p < IN_FLIGHT; ++p, at += slots * WIDTH)
      if (at < tail) packs[p] = load_pack<WIDTH>(row + at);
#pragma unroll
    for (int p = 0, at = first; p < IN_FLIGHT; ++p, at += slots * WIDTH)
      if (at < tail)
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) best.meet_next(packs[p].values[k], at + k);
  }
#pragma unroll 1
  for (int at = tail + slot; at < length; at += slots) best.meet_next(row[at], at);

  best = best_of_slots(best, slot, slots, 1);
  if (slot > 0 || output >= layout.outputs) return;
  const i64 index = layout.chunk_start() + best.index;
  write(values, indices, output, best.value, origins ? origins[output * layout.length + index] : index);
}

// For any other stride. A block is (threads across the outputs, threads along the axis), and a thread takes WIDTH
// outputs, which must be aligned neighbours in x. It has the arguments of `max_along_rows`, but takes no origins.
template <class T, bool LAST, int WIDTH>
__global__ void __launch_bounds__(THREADS)
    max_down_columns(const T* __restrict__ x, Layout layout, T* values, i64* indices, const i64*) {
  constexpr int IN_FLIGHT = 8;
  const int slot = threadIdx.y, slots = blockDim.y;
  const i64 output = ((i64)blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
  const T* column = x + layout.offset(output) + slot * layout.stride;
  const i64 apart = slots * layout.stride;
  const int length = layout.chunk_length(output);

  Best<T, LAST> best[WIDTH];
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) best[k] = Best<T, LAST>::none();
#pragma unroll 1
  for (int first = slot; first < length; first += IN_FLIGHT * slots) {
    Packed<T, WIDTH> packs[IN_FLIGHT];
#pragma unroll
    for (int p = 0, at = first; p < IN_FLIGHT; ++p, at += slots, column += apart)
      if (at < length) packs[p] = load_pack<WIDTH>(column);
#pragma unroll
    for (int p = 0, at = first; p < IN_FLIGHT; ++p, at += slots)
      if (at < length)
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) best[k].meet_next(packs[p].values[k], at);
  }

  Packed<T, WIDTH> largest;
  Packed<i64, WIDTH> found_at;
#pragma unroll
  for (int k = 0; k < WIDTH; ++k) {
    const auto winner = best_of_slots(best[k], slot, slots, blockDim.x);
    largest.values[k] = winner.value;
    found_at.values[k] = layout.chunk_start() + winner.index;
  }
  if (slot > 0 || output >= layout.outputs) return;
  if (indices && gridDim.y == 1) {
    *reinterpret_cast<Packed<T, WIDTH>*>(values + output) = largest;
    *reinterpret_cast<Packed<i64, WIDTH>*>(indices + output) = found_at;
  } else {
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) write(values, indices, output + k, largest.values[k], found_at.values[k]);
  }
}
