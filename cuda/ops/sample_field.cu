// Walkers draw directions from a field of weights, each draw conditioned on the one before. A warp is a walker.
#include "ops/warp_draw.cuh"

constexpr int THREADS = 128, RUN = 4;

// faults[BAD_ARGUMENT] is set to 1, and faults[BAD_VOXEL] to one more than the number of a voxel that is not finite.
constexpr int BAD_ARGUMENT = 0, BAD_VOXEL = 1;

__device__ __forceinline__ i64 whole_runs(i64 directions) { return (directions + RUN - 1) / RUN * RUN; }

// rows[previous, k] = condition[k, previous], each row filled up with zeros to whole runs. A thread is an element.
template <class C>
__global__ void condition_rows(const C* __restrict__ condition, i64 directions, i64 row_stride, i64 column_stride,
                               C* rows, i64* faults) {
  const i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x;
  const i64 previous = at / whole_runs(directions), k = at % whole_runs(directions);
  if (previous >= directions) return;
  const C factor = k < directions ? condition[k * row_stride + previous * column_stride] : 0;
  if (not_at_most((C)0, factor) || isinf(factor)) faults[BAD_ARGUMENT] = 1;
  rows[at] = factor;
}

// The weights of one draw, computed as Real. PACKED promises that `values` is aligned, whole runs of stride 1.
template <class Real, class T, class C, bool PACKED>
struct Weights {
  const T* __restrict__ values;
  const C* __restrict__ factors;  // null for no condition
  i64 stride;
  u32 directions;

  static __device__ __forceinline__ Real weigh(T value, C factor) {
    return clipped_product(widen<Real>(value), widen<Real>(factor));
  }

  __device__ __forceinline__ Real operator()(u32 k) const {
    return weigh(values[k * stride], factors ? factors[k] : 1);
  }

  __device__ __forceinline__ Packed<T, RUN> run_of_values(u32 first) const {
    Packed<T, RUN> run;
    if constexpr (PACKED) {
      run = load_pack<RUN>(values + first);
    } else {
#pragma unroll
      for (int k = 0; k < RUN; ++k) run.values[k] = first + k < directions ? values[(first + k) * stride] : 0;
    }
    return run;
  }

  // This lane's sum; NaN if one of its values is not finite.
  __device__ __forceinline__ Real lane_sum() const {
    constexpr int IN_FLIGHT = sizeof(Real) == 4 ? 4 : 1;
    Real sum = 0;
    T zero_if_finite = 0;
#pragma unroll 1
    for (u32 first = lane_index() * RUN; first < directions; first += IN_FLIGHT * 32 * RUN) {
      Packed<T, RUN> runs[IN_FLIGHT];
      Packed<C, RUN> scales[IN_FLIGHT];
#pragma unroll
      for (u32 p = 0, at = first; p < IN_FLIGHT; ++p, at += 32 * RUN) {
        runs[p] = at < directions ? run_of_values(at) : Packed<T, RUN>{};
        scales[p] = factors && at < directions ? load_pack<RUN>(factors + at) : Packed<C, RUN>{{1, 1, 1, 1}};
      }
#pragma unroll
      for (int p = 0; p < IN_FLIGHT; ++p)
#pragma unroll
        for (int k = 0; k < RUN; ++k) {
          sum += weigh(runs[p].values[k], scales[p].values[k]);
          zero_if_finite = fma(runs[p].values[k], (T)0, zero_if_finite);
        }
    }
    return sum + zero_if_finite;
  }
};

// A direction, NO_WEIGHT or NOT_FINITE. Weights near the ends of float32's range are summed again in float64.
template <bool PACKED, class T, class C>
__device__ __forceinline__ int draw(const T* values, const C* factors, const FieldLayout& field, WalkerWords& words) {
  const u32 directions = field.directions;
  if constexpr (sizeof(T) == 4 && sizeof(C) == 4) {
    const Weights<float, T, C, PACKED> weights = {values, factors, field.direction_stride, directions};
    const LaneWeights<float> sums(weights.lane_sum());
    if (sums.total > 1e-18f && sums.total < 1e36f) return draw_direction<RUN>(sums, weights, directions, words);
  }
  const Weights<double, T, C, PACKED> weights = {values, factors, field.direction_stride, directions};
  const LaneWeights<double> sums(weights.lane_sum());
  return isfinite(sums.total) ? draw_direction<RUN>(sums, weights, directions, words) : NOT_FINITE;
}

// `voxels` is (steps, walkers, 3) and `draws` (steps, walkers). `rows` is from `condition_rows`; it and `previous` may
// be null. A walker stops at an index that is out of range.
template <class T, class C, class Index, bool PACKED>
__global__ void __launch_bounds__(THREADS)
    sample_field(const T* __restrict__ values, FieldLayout field, const C* __restrict__ rows,
                 const Index* __restrict__ voxels, const i64* __restrict__ previous, i64 steps, i64 walkers, u64 key,
                 i64* draws, i64* faults) {
  const i64 walker = ((i64)blockIdx.x * THREADS + threadIdx.x) / 32;
  if (walker >= walkers) return;
  if (previous && (previous[walker] < NO_WEIGHT || previous[walker] >= field.directions)) {
    faults[BAD_ARGUMENT] = 1;
    return;
  }
  WalkerWords words(walker, key);
  int last = previous ? previous[walker] : 0;
  for (i64 at = walker; at < steps * walkers; at += walkers) {
    const i64 voxel[3] = {voxels[3 * at], voxels[3 * at + 1], voxels[3 * at + 2]};
    if (!field.holds(voxel)) {
      faults[BAD_ARGUMENT] = 1;
      return;
    }
    if (last >= 0) {
      const bool conditioned = rows && (previous || at != walker);
      const C* factors = conditioned ? rows + last * whole_runs(field.directions) : nullptr;
      last = draw<PACKED>(values + field.offset(voxel), factors, field, words);
      if (last == NOT_FINITE) faults[BAD_VOXEL] = field.number(voxel) + 1;
    }
    if (lane_index() == 0) draws[at] = last;
  }
}
