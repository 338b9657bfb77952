// The filter for any number of particles. A team of blocks runs all of a filter's steps, then takes the next filter.
// In a step each tile is gathered from its ancestors, moved, weighed and written in one pass. The team then meets
// once, and every block ranks the segments for itself, which is quicker than waiting for one that does.
#include "filter/tiled/ancestors.cuh"
#include "filter/propagate.cuh"
#include "filter/record.cuh"
#include "filter/tiled/team.cuh"

struct Shared {
  u64 ends[1 + RESIDUAL][MOST_PARTS];
  Marks marks;
  Staging staging;
  Board board;
  WarpMass<u64> ranking[WARPS];
  Constants constants;
  WarpMoments moments;
  Recorder recorder;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch must ask for all of the shared memory");

// One block's share of one filter. Every thread of the team calls each method.
struct Worker {
  const Job& job;
  Shared& shared;
  Team& team;
  int filter;
  Verdict verdict;
  int copied;

  __device__ __forceinline__ Spot spot_of(int tile) const { return {filter, tile * TILE, job.sizes.particles}; }
  __device__ __forceinline__ Ladder ladder_of(int k) const { return {job, team.index, k & 1}; }
  __device__ __forceinline__ Ladder residual_ladder(int which) const { return {job, team.index, 2 + which}; }
  __device__ __forceinline__ const real* particles_after(int k) const { return k < 0 ? job.clouds.particles_in : job.clouds.particles[k & 1]; }
  __device__ __forceinline__ const real* log_weights_after(int k) const { return k < 0 ? job.clouds.log_weights_in : job.clouds.log_weights[k & 1]; }

  // The last block has the least to do, so it keeps the records.
  __device__ __forceinline__ int from_last() const { return job.sizes.team_blocks - 1 - team.member; }
  __device__ __forceinline__ bool records() const { return !ADVANCE && from_last() == 0 && threadIdx.x == THREADS - 1; }

  template <class OnTile, class OnSegment>
  __device__ __forceinline__ void for_own_tiles(OnTile on_tile, OnSegment on_segment, bool backwards = false) const {
#pragma unroll 1
    for (int turn = team.member; turn < job.sizes.segments; turn += job.sizes.team_blocks) {
      const int segment = backwards ? job.sizes.segments - 1 - turn : turn;
      const int first = NESTED ? segment * job.sizes.segment_tiles : segment;
      const int n = NESTED ? min(job.sizes.segment_tiles, job.sizes.tiles - first) : 1;
#pragma unroll 1
      for (int done = 0; done < n; ++done) on_tile(first + (backwards ? n - 1 - done : done));
      if (NESTED) on_segment(segment, first, n);
    }
  }

  template <class OnTile>
  __device__ __forceinline__ void for_own_tiles(OnTile on_tile) const {
    for_own_tiles(on_tile, [](int, int, int) {});
  }

  __device__ __forceinline__ void rank_tiles(Ladder ladder, int segment, int first, int n) const {
    __syncthreads();
    const Mass mass = rank(job, ladder.tile_masses() + first, n, ladder.tile_ends() + first, shared.ranking);
    if (threadIdx.x == 0) ladder.segment_masses()[segment] = mass;
  }

  __device__ __forceinline__ Mass rank_segments(Ladder ladder, u64* ends) const {
    return rank(job, ladder.segment_masses(), job.sizes.segments, ends, shared.ranking);
  }

  // A tile of the particles after step k, resampled with the draws of step `drawn`. One barrier or two.
  __device__ __forceinline__ void gather(Tile& tile, Spot spot, int k, int drawn, Step step, int (&ancestors)[ITEMS]) const {
    const Targets targets(job, spot, drawn, step, copied);
    find_ancestors(RESIDUAL ? residual_ladder(COPIES) : ladder_of(k), shared.ends, shared.marks, spot, targets, ancestors);
    load_states(tile, particles_after(k) + spot.row() * STATES, ancestors);
    equalise(tile, spot);
  }

  // Step -1 weighs the given particles again as they are, and so comes to the bits of the launch before.
  __device__ __forceinline__ void step_tile(int index, int k, Step step) const {
    const Spot spot = spot_of(index);
    const Ladder ladder = ladder_of(k);
    Tile tile;
    int ancestors[ITEMS];
    if (agreed(verdict.resample)) {
      gather(tile, spot, k - 1, k, step, ancestors);
    } else {
      load_tile(tile, spot, particles_after(k - 1), log_weights_after(k - 1));
      verdict.normalise(tile);
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) ancestors[i] = spot.index(i);
      __syncthreads();
    }
    if (k >= 0) {
      if (agreed(spot.index(0) - lane_index() < spot.particles)) move(job, shared.constants, tile, spot, k, step);
      store_staged(tile, spot, job.clouds.particles[k & 1] + spot.row() * STATES, shared.staging);
      if (HISTORY || RESIDUAL || (!ADVANCE && (k + 1 == job.span.steps || job.sizes.resample_at < (real)spot.particles)))
        store_each(spot, job.clouds.log_weights[k & 1] + spot.row(), [&](int i) { return tile.log_weights[i]; });
      if (HISTORY) record_particles(job, tile, spot, k, ancestors);
    }
    const Tally tally = weigh(tile, shared.board, shared.moments);
    if (!RESIDUAL) ladder.write_cdf(index, tally);
    ladder.write_mass(index, tally);
    pool_warp_moments(shared.moments, tally, [&](int column, real value) { ladder.tile_moments()[(i64)column * job.sizes.tiles + index] = value; });
  }

  __device__ __forceinline__ void step_all(int k, Step step) {
    const Ladder ladder = ladder_of(k);
    const bool backwards = k & 1;  // so that a step begins with what the last one left in the cache
    for_own_tiles([&](int tile) { step_tile(tile, k, step); }, [&](int segment, int first, int n) {
      rank_tiles(ladder, segment, first, n);
      pool_ranked_moments(ladder.tile_moments() + first, job.sizes.tiles, ladder.tile_ends() + first, n, warp_index(), WARPS,
                          [&](int column, real value) { ladder.segment_moments()[column * job.sizes.segments + segment] = value; });
    }, backwards);
    team.wait(job);
    verdict = Verdict(job, rank_segments(ladder, shared.ends[0]));
  }

  __device__ __forceinline__ void record(int k) const {
    if (records()) shared.recorder.record(job, filter, k, verdict);
    pool_ranked_moments(ladder_of(k).segment_moments(), job.sizes.segments, shared.ends[0], job.sizes.segments,
                        from_last() * WARPS + warp_index(), job.sizes.team_blocks * WARPS,
                        [&](int column, real value) { record_moment(job, filter, k, column, value); });
    if (!HISTORY) return;
    for_own_tiles([&](int index) {
      Tile tile;
      load_log_weights(tile, spot_of(index), log_weights_after(k) + spot_of(index).row());
      record_log_weights(job, tile, spot_of(index), k, verdict);
    });
  }

  // Residual resampling needs the total weight first, so it takes a second pass and a second meeting.
  __device__ __forceinline__ void split_weights(int k) {
    Mass masses[2];
#pragma unroll 1
    for (int which = COPIES; which <= REMAINDERS; ++which) {
      const Ladder ladder = residual_ladder(which);
      for_own_tiles([&](int index) {
        Tile tile;
        load_log_weights(tile, spot_of(index), log_weights_after(k) + spot_of(index).row());
        __syncthreads();
        const Tally tally = tally_residual(tile, verdict, which, shared.board);
        ladder.write_cdf(index, tally);
        ladder.write_mass(index, tally);
      }, [&](int segment, int first, int n) { rank_tiles(ladder, segment, first, n); });
    }
    team.wait(job);
#pragma unroll
    for (int which = 0; which <= RESIDUAL; ++which) masses[which] = rank_segments(residual_ladder(which), shared.ends[which]);
    copied = count_copied(job, masses[COPIES], masses[RESIDUAL]);
  }

  __device__ __forceinline__ void finish_advance(Step step) const {
    const bool failed = advance_failed(job, filter, verdict);
    for_own_tiles([&](int index) {
      Tile tile;
      int ancestors[ITEMS];
      if (failed) load_tile(tile, spot_of(index), particles_after(0), job.clouds.log_weights_in);
      else gather(tile, spot_of(index), 0, 0, step, ancestors);
      store_advanced(job, tile, spot_of(index), failed, job.clouds.particles[1]);
      __syncthreads();
    });
  }

  __device__ __forceinline__ void run() {
    const int steps = job.span.steps;
    const Rows rows(job, filter);
    prepare_filter(job, filter, shared.constants, team.member * THREADS + threadIdx.x, job.sizes.team_blocks * THREADS);
    if (records()) shared.recorder.open(job, filter);
    team.wait(job);

    int k = !ADVANCE && job.clouds.particles_in ? -1 : 0;
    Step step = rows.step(0);
#pragma unroll 1
    for (; k < steps; ++k) {
      const Step next = rows.step(min(k + 1, steps - 1));  // asked for early, to be here when it is needed
      step_all(k, step);
      step = next;
      if (verdict.failed) break;
      if (!ADVANCE && k >= 0) record(k);
      verdict.resample &= k >= 0 || job.clouds.first_step > 0;
      if (RESIDUAL && verdict.resample && (ADVANCE || k + 1 < steps)) split_weights(k);
    }
    if (ADVANCE) finish_advance(step);
    if (records()) shared.recorder.close(job, filter, k);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) filter(const __grid_constant__ Job job) {
  extern __shared__ __align__(32) char memory[];
  Team team(job);
  ((Shared*)memory)->marks.clear();
  const u32 teams = gridDim.x / (u32)job.sizes.team_blocks;
#pragma unroll 1
  for (u32 index = team.index; index < job.sizes.filters; index += teams) Worker{job, *(Shared*)memory, team, (int)index, {}, 0}.run();
}
