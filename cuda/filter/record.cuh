// Writes what a step gave to the results.
#pragma once
#include "filter/moments.cuh"
#include "filter/step_values.cuh"

// A filter's log-likelihoods, in shared memory. One and the same thread calls all three methods.
struct Recorder {
  double of_span, running;

  __device__ __forceinline__ void open(const Job& job, int filter) {
    of_span = 0;
    running = job.span.log_likelihoods[filter];
  }

  __device__ __forceinline__ void record(const Job& job, int filter, int k, Verdict verdict) {
    const i64 cell = cell_of(job, filter, k);
    const bool weighed = Rows(job, filter).observation(k).observed != 0 || (DROP_NAN && __ldcg(job.results.dropped + cell));
    const double increment = weighed ? ((double)verdict.exponent + (double)log_two(verdict.mean_weight)) * LN_2 : 0.0;
    job.results.increments[cell] = increment;
    job.results.ess[cell] = verdict.ess;
    job.results.resampled[cell] = verdict.resample;
    // Never fused with the product above, so that the sums are those of the increments as reported.
    of_span = __dadd_rn(of_span, increment);
    running = __dadd_rn(running, increment);
  }

  __device__ __forceinline__ void close(const Job& job, int filter, int steps_done) const {
    job.results.log_likelihood[filter] = of_span;
    job.results.running_log_likelihood[filter] = running;
    job.results.steps_done[filter] = steps_done;
  }
};

__device__ __forceinline__ void record_moment(const Job& job, int filter, int k, int column, real value) {
  const i64 row = cell_of(job, filter, k) * FEATURES;
  if (MOMENTS == 1 || column < FEATURES) {
    job.results.mean[row + column] = value;
  } else if (MOMENTS == 2) {
    job.results.spread[row + column - FEATURES] = value;
  } else {
    const Pair pair = pair_of(column - FEATURES);
    job.results.spread[(row + pair.first) * FEATURES + pair.second] = value;
    job.results.spread[(row + pair.second) * FEATURES + pair.first] = value;
  }
}

__device__ __forceinline__ i64 history_row(const Job& job, Spot spot, int k) {
  return cell_of(job, spot.filter, k) * spot.particles;
}

__device__ __forceinline__ void record_particles(const Job& job, const Tile& tile, Spot spot, int k, const int (&ancestors)[ITEMS]) {
  store_states(tile, spot, job.history.particles + history_row(job, spot, k) * STATES);
  store_each(spot, job.history.ancestors + history_row(job, spot, k), [&](int i) { return ancestors[i]; });
}

__device__ __forceinline__ void record_log_weights(const Job& job, const Tile& tile, Spot spot, int k, Verdict verdict) {
  const real rest = log2(verdict.mean_weight * spot.particles);
  store_each(spot, job.history.log_weights + history_row(job, spot, k),
             [&](int i) { return ((tile.log_weights[i] - verdict.exponent) - rest) * real(LN_2); });
}

// Whether `advance` must report the filter as failed. A barrier must have passed since its particles moved.
__device__ __forceinline__ bool advance_failed(const Job& job, int filter, Verdict verdict) {
  return verdict.failed || __ldcg(job.clouds.nan_at + filter) != NEVER;
}

__device__ __forceinline__ void store_advanced(const Job& job, const Tile& tile, Spot spot, bool failed, real* particles) {
  const real log_weight = failed ? __int_as_float(0x7fc00000) : job.sizes.equal_log_weight;
  store_states(tile, spot, particles + spot.row() * STATES);
  store_each(spot, job.clouds.log_weights[0] + spot.row(), [&](int) { return log_weight; });
}
