// `cupf.resample`: ancestors from (rows, count) weights, count under 2^31.
// Weights become fixed-point numbers, whose cumulative sums are exact; each slot then searches them for its position.
// The first three kernels give a warp one segment of one row. Blocks hold whole warps.
#include "math/random.cuh"
#include "warp.cuh"

enum Scheme { SYSTEMATIC, STRATIFIED, MULTINOMIAL, RESIDUAL };

// What is summed: the weights, or the whole or the fractional part of each expected number of children.
enum Amount { WEIGHT, WHOLE, FRACTION };

struct Weights {
  const void* data;
  u64* largest;  // (rows,): the bits of a double, which order as it does
  u64* totals;   // (rows,): the fixed-point sum of WEIGHT; only the other amounts read it
  i64 rows, count;
  i64 segments, segment_length;  // of a row; the length is a multiple of 32
  i64 bytes;                     // of one weight: 4 or 8
  i64 one;                       // a row's largest weight in fixed point: a power of two, under 2^62 / count

  __device__ double at(i64 row, i64 index) const {
    if (bytes == 8) return ((const double*)data)[row * count + index];
    const u32 bits = ((const u32*)data)[row * count + index];
    if (bits & 0x7f800000u) return __uint_as_float(bits);
    return (bits & 0x7fffffu) * (bits >> 31 ? -0x1p-149 : 0x1p-149);  // a conversion would flush it to zero
  }

  __device__ u64 fixed(int amount, i64 row, i64 index) const {
    const u64 weight = (u64)(at(row, index) / __longlong_as_double(largest[row]) * (double)one);
    if (amount == WEIGHT) return weight;
    const double expected = (double)weight * ((double)count / (double)totals[row]);
    // Rounding may leave a whole number just under its value, which would cost the particle a certain child.
    const double whole = floor(expected * (1 + 0x1p-40));
    return (u64)(amount == WHOLE ? whole : fmax(expected - whole, 0.0) * (double)one);
  }
};

// The calling warp's segment. Warps past the last segment have `row >= weights.rows`.
struct Segment {
  i64 number, row, first, end;

  __device__ explicit Segment(const Weights& weights) {
    number = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / 32;
    row = number / weights.segments;
    first = number % weights.segments * weights.segment_length;
    end = first + weights.segment_length < weights.count ? first + weights.segment_length : weights.count;
  }
};

// Raises `largest`, which starts at 0. A negative or NaN weight makes it NaN.
extern "C" __global__ void find_largest(Weights weights) {
  const Segment segment(weights);
  if (segment.row >= weights.rows) return;
  u64 largest = 0;
  for (i64 index = segment.first + lane_index(); index < segment.end; index += 32) {
    const double weight = weights.at(segment.row, index);
    const u64 bits = weight >= 0 ? (u64)__double_as_longlong(fabs(weight)) : 0x7ff8000000000000ull;
    largest = bits > largest ? bits : largest;
  }
  largest = warp_max(largest);
  if (lane_index() == 31) atomicMax(weights.largest + segment.row, largest);
}

// Writes `sums`, (rows, segments), and adds those of WEIGHT to `totals`, which starts at 0.
extern "C" __global__ void sum_segments(Weights weights, int amount, u64* sums) {
  const Segment segment(weights);
  if (segment.row >= weights.rows) return;
  u64 sum = 0;
  for (i64 index = segment.first + lane_index(); index < segment.end; index += 32)
    sum += weights.fixed(amount, segment.row, index);
  sum = warp_scan(sum);
  if (lane_index() == 31) {
    sums[segment.number] = sum;
    if (amount == WEIGHT) atomicAdd(weights.totals + segment.row, sum);
  }
}

// Writes `cumulative`, (rows, count).
extern "C" __global__ void accumulate(Weights weights, int amount, const u64* sums, u64* cumulative) {
  const Segment segment(weights);
  if (segment.row >= weights.rows) return;
  u64 before = 0;
  for (i64 number = segment.row * weights.segments + lane_index(); number < segment.number; number += 32)
    before += sums[number];
  before = of_last_lane(warp_scan(before));
  for (i64 first = segment.first; first < segment.end; first += 32) {
    const i64 index = first + lane_index();
    const bool inside = index < segment.end;
    const u64 through = before + warp_scan(inside ? weights.fixed(amount, segment.row, index) : 0);
    if (inside) cumulative[segment.row * weights.count + index] = through;
    before = of_last_lane(through);
  }
}

// The first index whose cumulative sum exceeds `position`; never past the last.
__device__ i64 first_above(const u64* cumulative, i64 count, u64 position) {
  u32 low = 0, high = (u32)count - 1;
  while (low < high) {
    const u32 middle = (low + high) / 2;
    if (cumulative[middle] > position) high = middle;
    else low = middle + 1;
  }
  return low;
}

// A uniform in [0, 1), times 2^64. A stream is named by its row and slot.
__device__ u64 drawn_uniform(u64 key, i64 row, i64 slot) {
  const Words words = philox({0, (u32)slot, (u32)row, (u32)(row >> 32)}, key);
  return (u64)words.x << 32 | words.y;
}

// A thread a slot. `uniforms` is null, (rows,) for SYSTEMATIC, or (rows, count). For RESIDUAL, `certain` holds the
// cumulative WHOLE amounts, which fill the first slots, and `cumulative` the FRACTION; else `certain` is not read.
extern "C" __global__ void choose(const u64* cumulative, const u64* certain, const double* uniforms, u64 key,
                                  int scheme, i64 rows, i64 count, i64* ancestors) {
  const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 row = index / count, slot = index - row * count;
  if (row >= rows) return;
  if (scheme == RESIDUAL && (u64)slot < certain[row * count + count - 1]) {
    ancestors[index] = first_above(certain + row * count, count, slot);
    return;
  }
  const bool shared = scheme == SYSTEMATIC;
  const u64 uniform =
      uniforms ? (u64)(uniforms[shared ? row : index] * 0x1p64) : drawn_uniform(key, row, shared ? 0 : slot);
  const u64 total = cumulative[row * count + count - 1];
  u64 position = __umul64hi(uniform, total);
  if (scheme == SYSTEMATIC || scheme == STRATIFIED)  // (slot total + position) / count, without overflow
    position = slot * (total / count) + (slot * (total % count) + position) / count;
  ancestors[index] = first_above(cumulative + row * count, count, position);
}
