// Probabilistic tractography: each walker draws a direction near its heading and steps along it. A warp is a walker.
//
// A walk is a pure function of the key and the walker's number. So the kernel runs twice, to count the steps and then
// to write the points, and no memory is set aside for steps that are never taken.
#include "ops/warp_draw.cuh"

constexpr int THREADS = 128;

struct Rules {
  double step_size, least_cosine, threshold, max_steps;
};

// The field at one position: a blend of the 8 voxels around it or, with CORNERS = 1, the nearest. Edges clamp.
template <class T, int CORNERS>
struct Blend {
  const T* corners[CORNERS];
  T corner_weights[CORNERS];
  i64 stride;

  __device__ __forceinline__ Blend(const T* values, const FieldLayout& field, const double (&position)[3])
      : stride(field.direction_stride) {
    i64 offsets[3][2];
    T nearness[3][2];
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      const i64 last = field.extents[axis] - 1;
      const double inside = min(max(position[axis], 0.0), (double)last);
      const double below = CORNERS == 1 ? rint(inside) : floor(inside);
      offsets[axis][0] = (i64)below * field.strides[axis];
      offsets[axis][1] = offsets[axis][0] + (inside > below ? field.strides[axis] : 0);
      nearness[axis][1] = CORNERS == 1 ? 0 : inside - below;
      nearness[axis][0] = 1 - nearness[axis][1];
    }
#pragma unroll
    for (int c = 0; c < CORNERS; ++c) {
      corners[c] = values + offsets[0][c / 4] + offsets[1][c / 2 % 2] + offsets[2][c % 2];
      corner_weights[c] = nearness[0][c / 4] * nearness[1][c / 2 % 2] * nearness[2][c % 2];
    }
  }

  // Explicit fused operations, here and in `cosine`, give the same bits wherever the call is inlined.
  __device__ __forceinline__ T operator()(u32 k) const {
    T value = 0;
#pragma unroll
    for (int c = 0; c < CORNERS; ++c) value = fma(corner_weights[c], corners[c][k * stride], value);
    return value;
  }
};

using Unit = Packed<float, 4>;  // the last is padding

__device__ __forceinline__ float cosine(Unit a, Unit b) {
  return fma(a.values[0], b.values[0], fma(a.values[1], b.values[1], a.values[2] * b.values[2]));
}

// So many blended values a warp keeps in shared memory; those of further directions are blended again.
template <class T>
constexpr u32 KEPT = 3072 / sizeof(T);

// The largest value, at least 0; NaN if any is not finite. Fills `kept`. Every lane calls it and gets the result.
template <class T, int CORNERS>
__device__ __forceinline__ T largest_value(const Blend<T, CORNERS>& blend, u32 directions, T* kept) {
  T largest = 0;
  bool finite = true;
  __syncwarp();
#pragma unroll 2
  for (u32 k = lane_index(); k < directions; k += 32) {
    const T value = blend(k);
    largest = max(largest, value);
    finite &= isfinite(value);
    if (k < KEPT<T>) kept[k] = value;
  }
  __syncwarp();
  return __all_sync(ALL_LANES, finite) ? warp_max(largest) : not_a_number<T>();
}

// A direction, NO_WEIGHT or NOT_FINITE. Every lane calls it and gets the result.
template <class T, int CORNERS>
__device__ __forceinline__ int draw(const Blend<T, CORNERS>& blend, const Unit* units, u32 directions, Unit heading,
                                    const Rules& rules, WalkerWords& words) {
  __shared__ T of_warp[THREADS / 32][KEPT<T>];
  T* kept = of_warp[warp_index()];
  const T largest = largest_value(blend, directions, kept);
  if (!(largest > 0)) return largest == 0 ? NO_WEIGHT : NOT_FINITE;
  const T least = (T)rules.threshold * largest;
  const T scale = largest > (T)0x1p60 ? (T)0x1p-60 : largest < (T)0x1p-60 ? (T)0x1p60 : 1;  // keeps the sum in range
  const float least_cosine = rules.least_cosine;
  const auto weight = [&](u32 k) -> T {
    if (fabs(cosine(units[k], heading)) < least_cosine) return 0;
    const T value = k < KEPT<T> ? kept[k] : blend(k);
    return value >= least ? value * scale : 0;
  };
  T lane_sum = 0;
  for (u32 k = lane_index(); k < directions; k += 32) lane_sum += weight(k);
  return draw_direction<1>(LaneWeights<T>(lane_sum), weight, directions, words);
}

// The nearest voxel's number, or -1 outside the field.
__device__ __forceinline__ i64 voxel_number(const FieldLayout& field, const double (&position)[3]) {
  const i64 voxel[3] = {__double2ll_rn(position[0]), __double2ll_rn(position[1]), __double2ll_rn(position[2])};
  return field.holds(voxel) ? field.number(voxel) : -1;
}

// With no `points`, writes `lengths`. With them, writes each walker's from row `offsets[walker]` on, and adds to
// `visits`. `axes` are the unit directions and `units` their float32 copies; `mask` may be null. The starts lie inside
// the field. Values that are not finite set `fault` to one more than the number of the walker's voxel.
template <class T, int CORNERS>
__global__ void __launch_bounds__(THREADS)
    track(const T* __restrict__ values, FieldLayout field, const double* __restrict__ axes,
          const Unit* __restrict__ units, const bool* __restrict__ mask, const double* __restrict__ starts,
          const double* __restrict__ headings, i64 walkers, Rules rules, u64 key, i64* lengths,
          const i64* __restrict__ offsets, double* points, u64* visits, i64* fault) {
  const i64 walker = ((i64)blockIdx.x * THREADS + threadIdx.x) / 32;
  if (walker >= walkers) return;
  WalkerWords words(walker, key);
  double position[3] = {starts[3 * walker], starts[3 * walker + 1], starts[3 * walker + 2]};
  Unit heading = {{(float)headings[3 * walker], (float)headings[3 * walker + 1], (float)headings[3 * walker + 2]}};
  const int most_steps = points ? (int)lengths[walker] : (int)rules.max_steps;

  int steps = 0;
  for (i64 voxel = voxel_number(field, position);; ++steps) {
    if (points && lane_index() == 0) {
#pragma unroll
      for (int axis = 0; axis < 3; ++axis) points[3 * (offsets[walker] + steps) + axis] = position[axis];
      atomicAdd(visits + voxel, 1ull);
    }
    if (steps == most_steps) break;

    const int drawn = draw(Blend<T, CORNERS>(values, field, position), units, field.directions, heading, rules, words);
    if (drawn == NOT_FINITE) *fault = voxel + 1;
    if (drawn < 0) break;
    const Unit unit = units[drawn];
    const float forwards = cosine(unit, heading) < 0 ? -1 : 1;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      heading.values[axis] = forwards * unit.values[axis];
      position[axis] += forwards * rules.step_size * axes[3 * (i64)drawn + axis];
    }
    voxel = voxel_number(field, position);
    if (voxel < 0 || (mask && !mask[voxel])) break;
  }
  if (!points && lane_index() == 0) lengths[walker] = steps;
}
