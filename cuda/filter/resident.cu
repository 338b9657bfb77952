// The filter for as many particles as one block holds. A block runs all of a filter's steps with the particles
// in its registers; they pass through shared memory only to be resampled. Two barriers a step.
#include "filter/offspring_scatter.cuh"
#include "filter/propagate.cuh"
#include "filter/record.cuh"

struct Shared {
  Piece states[PIECES][TILE];
  Counts cdf[1 + RESIDUAL][ORDERED ? 1 : THREADS];
  Marks marks;
  Board board;
  Constants constants;
  WarpMoments moments;
  Recorder recorder;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch must ask for all of the shared memory");

// What `offer` has left in shared memory, for a scheme that is not ordered.
struct Offer {
  Count totals[1 + RESIDUAL];
  int copied;
};

// Threads that the launch leaves out hold sums that no goal reaches.
__device__ __forceinline__ void pad_cdf(Shared& shared) {
  for (int k = blockDim.x * ITEMS + threadIdx.x; k < TILE; k += blockDim.x)
    for (auto& cdf : shared.cdf) ((Count*)cdf)[k] = ~Count(0);
}

// Lays out the tile to be resampled with the draws of step k. Every thread calls it; a barrier must follow.
__device__ __forceinline__ Offer offer(const Job& job, Shared& shared, const Tile& tile, Spot spot, int k, Step step,
                                       const Tally& tally, Verdict verdict) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) store_state(tile.x[i], &shared.states[0][place(i)], TILE);
  if constexpr (ORDERED) {
    mark_whole(Marker(shared.marks, Targets(job, spot, k, step, 0)), tally, spot.particles);
    return {};
  }
  Offer made = {};
  Mass masses[1 + RESIDUAL];
#pragma unroll
  for (int which = 0; which <= RESIDUAL; ++which) {
    if (RESIDUAL) __syncthreads();
    const Tally part = RESIDUAL ? tally_residual(tile, verdict, which, shared.board) : tally;
    shared.cdf[which][threadIdx.x] = part.cdf;
    made.totals[which] = part.total;
    masses[which] = part.mass;
  }
  if (RESIDUAL) made.copied = count_copied(job, masses[COPIES], masses[RESIDUAL]);
  return made;
}

__device__ __forceinline__ void search(const Targets& targets, const Shared& shared, Offer offered, Spot spot, int (&ancestors)[ITEMS]) {
  Count goals[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int index = spot.nearest(i);
    const bool remainder = targets.is_remainder(index);
    goals[i] = targets.goal(i, index, remainder ? offered.totals[RESIDUAL] : offered.totals[0]);
    ancestors[i] = remainder * TILE;
  }
  search_tiles((const Count*)shared.cdf, goals, ancestors);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) ancestors[i] &= TILE - 1;
}

__device__ __forceinline__ void resample(const Job& job, Shared& shared, Offer offered, Tile& tile, Spot spot, int k,
                                         Step step, int (&ancestors)[ITEMS]) {
  if constexpr (ORDERED) shared.marks.collect(ancestors);
  else search(Targets(job, spot, k, step, offered.copied), shared, offered, spot, ancestors);
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) load_state(tile.x[i], &shared.states[0][ancestors[i]], TILE);
  equalise(tile, spot);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) filter(const __grid_constant__ Job job) {
  extern __shared__ __align__(32) char memory[];
  Shared& shared = *(Shared*)memory;
  const Spot spot = {job.first_of_piece + (int)blockIdx.x, 0, job.sizes.particles};
  const bool records = !ADVANCE && threadIdx.x == blockDim.x - 1;
  const int steps = job.span.steps;
  const Rows rows(job, spot.filter);

  Tile tile;
  load_tile(tile, spot, job.clouds.particles_in, job.clouds.log_weights_in);
  prepare_filter(job, spot.filter, shared.constants, threadIdx.x, blockDim.x);
  if (ORDERED) shared.marks.clear();
  else pad_cdf(shared);
  if (records) shared.recorder.open(job, spot.filter);
  __syncthreads();

  Verdict verdict;
  Offer offered = {};
  int ancestors[ITEMS];
  // A filter that goes on first weighs its particles again, as step -1, and so comes to the same bits.
  int k = !ADVANCE && job.clouds.particles_in ? -1 : 0;
  Step step = rows.step(0);
#pragma unroll 1
  for (; k < steps; ++k) {
    if (k >= 0) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) ancestors[i] = place(i);
      if (agreed(verdict.resample)) resample(job, shared, offered, tile, spot, k, step, ancestors);
      else verdict.normalise(tile);
      move(job, shared.constants, tile, spot, k, step);
      step = rows.step(min(k + 1, steps - 1));  // asked for early, to be here when it is needed
    }
    const Tally tally = weigh(tile, shared.board, shared.moments);
    verdict = Verdict(job, tally.mass);
    if (verdict.failed) break;
    if (!ADVANCE && k >= 0) {
      if (records) shared.recorder.record(job, spot.filter, k, verdict);
      pool_warp_moments(shared.moments, tally, [&](int column, real value) { record_moment(job, spot.filter, k, column, value); });
      if (HISTORY) record_particles(job, tile, spot, k, ancestors);
      if (HISTORY) record_log_weights(job, tile, spot, k, verdict);
    }
    verdict.resample &= (k >= 0 || job.clouds.first_step > 0) && (ADVANCE || k + 1 < steps);
    if (verdict.resample) offered = offer(job, shared, tile, spot, ADVANCE ? 0 : k + 1, step, tally, verdict);
    __syncthreads();
  }

  if (ADVANCE) {
    const bool failed = advance_failed(job, spot.filter, verdict);
    if (!failed) resample(job, shared, offered, tile, spot, 0, step, ancestors);
    return store_advanced(job, tile, spot, failed, job.clouds.particles[0]);
  }
  store_states(tile, spot, job.clouds.particles[0] + spot.row() * STATES);
  store_each(spot, job.clouds.log_weights[0] + spot.row(), [&](int i) { return tile.log_weights[i]; });
  if (records) shared.recorder.close(job, spot.filter, k);
}
