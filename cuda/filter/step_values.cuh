// What a filter's particles share: its constants, and for each step and substep a row of values.
// The rows are worked out in float64 when the kernel starts, a thread a row.
#pragma once
#include "filter/tile.cuh"

using model::Initial, model::Renew, model::Transition, model::Observation;

// The first word of Philox's counter keeps the three kinds of draw apart.
constexpr u32 FIXED_DRAWS = 0, RESAMPLING_DRAWS = 0x7fffff00u, SAMPLER_DRAWS = 0x80000000u;
constexpr u64 NEVER = ~0ull;

typedef KeyedStream<const RoundKeys&> JobStream;

__device__ __forceinline__ JobStream stream_of(const Job& job, u32 kind, int index, int step, int filter) {
  return {{kind, (u32)index, (u32)job.clouds.first_step + step, (u32)job.sizes.first_filter + filter}, job.keys};
}

// Of a step, in the results that have one value for each.
__device__ __forceinline__ i64 cell_of(const Job& job, int filter, int k) { return (i64)filter * job.span.steps + k; }

struct Step {
  u32 uniform;  // of the systematic resampling that leads into it
  int first_substep, end_substep;
};

template <class Stage>
constexpr int ROW_BYTES = Stage::HAS_ROW ? sizeof(typename Stage::Row) : 0;

// One filter's rows: the initial one; for each step a Step and those of two stages; then the substeps'.
struct Rows {
  static constexpr int HEAD_BYTES = 16, STEP_BYTES = HEAD_BYTES + ROW_BYTES<Observation> + ROW_BYTES<Renew>;
  char* start;

  __device__ __forceinline__ Rows(const Job& job, int filter) : start(job.clouds.rows + filter * job.span.row_bytes) {}
  __device__ __forceinline__ char* at(int step) const { return start + ROW_BYTES<Initial> + (i64)step * STEP_BYTES; }
  __device__ __forceinline__ Initial::Row& initial() const { return *(Initial::Row*)start; }
  __device__ __forceinline__ Step& step(int k) const { return *(Step*)at(k); }
  __device__ __forceinline__ Observation::Row& observation(int k) const { return *(Observation::Row*)(at(k) + HEAD_BYTES); }
  __device__ __forceinline__ Renew::Row& renew(int k) const { return *(Renew::Row*)(at(k + 1) - ROW_BYTES<Renew>); }
  __device__ __forceinline__ Transition::Row& transition(const Job& job, int substep) const {
    return *(Transition::Row*)(at(job.span.steps) + (i64)substep * ROW_BYTES<Transition>);
  }
};

// In shared memory.
struct alignas(16) Constants {
  real narrow[model::NARROW + 1];
};

__device__ __forceinline__ const double* constants_of(const Job& job, int filter) {
  return job.span.constants + filter * job.span.constants_stride;
}

__device__ __forceinline__ double read_feed(const Job& job, const Feed& feed, int filter, i64 row) {
  const i64 index = filter * feed.filter_stride + row * feed.row_stride;
  if (ADVANCE && feed.kind == Feed::GIVEN_Y) return ((const real*)((const char*)job.given.y + feed.offset))[index];
  const char* values = job.span.upload + feed.offset;
  return feed.kind == Feed::FLOATS ? ((const float*)values)[index] : ((const double*)values)[index];
}

template <class Stage>
__device__ __forceinline__ void prepare_row(const Job& job, int first_feed, int filter, i64 index, typename Stage::Row& row) {
  if constexpr (Stage::HAS_ROW) {
    double feeds[Stage::FEEDS + 1];
#pragma unroll
    for (int k = 0; k < Stage::FEEDS; ++k) feeds[k] = read_feed(job, job.span.feeds[first_feed + k], filter, index);
    Stage::prepare(constants_of(job, filter), job.sizes.tables, feeds, row);
  }
}

// Takes the caller's uniform for `advance`. One outside [0, 1] fails the filter.
__device__ __forceinline__ void take_uniform(const Job& job, int filter, Step& step) {
  const double uniform = job.given.uniforms[filter];
  step.uniform = __double2uint_rz(uniform * 0x1p32);  // saturates
  if (!(uniform >= 0 && uniform <= 1)) job.clouds.nan_at[filter] = 0;
}

// All `workers` threads that share the filter call it, and then meet at a barrier.
__device__ __forceinline__ void prepare_filter(const Job& job, int filter, Constants& constants, int worker, int workers) {
  constexpr int RENEW = Initial::FEEDS, TRANSITION = RENEW + Renew::FEEDS, OBSERVATION = TRANSITION + Transition::FEEDS;
  const Rows rows(job, filter);
  for (int k = threadIdx.x; k < model::NARROW; k += blockDim.x) constants.narrow[k] = (real)constants_of(job, filter)[k];
  if (worker == 0) {
    job.clouds.nan_at[filter] = NEVER;
    if (!ADVANCE && job.clouds.initialise) prepare_row<Initial>(job, 0, filter, 0, rows.initial());
  }
#pragma unroll 1
  for (int k = worker; k < job.span.steps; k += workers) {
    Step step = {stream_of(job, RESAMPLING_DRAWS, 0, k, filter).next().x, (int)job.span.substeps[k], (int)job.span.substeps[k + 1]};
    if (ADVANCE && job.given.uniforms) take_uniform(job, filter, step);
    if (DROP_NAN && !ADVANCE) job.results.dropped[cell_of(job, filter, k)] = 0;
    rows.step(k) = step;
    prepare_row<Renew>(job, RENEW, filter, k, rows.renew(k));
    prepare_row<Observation>(job, OBSERVATION, filter, k, rows.observation(k));
  }
  if constexpr (Transition::HAS_ROW) {
#pragma unroll 1
    for (int k = worker, end = job.span.substeps[job.span.steps]; k < end; k += workers)
      prepare_row<Transition>(job, TRANSITION, filter, k, rows.transition(job, k));
  }
}
