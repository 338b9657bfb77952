// The running sum of a filter's weights when they fill many tiles, in up to three rungs: of the particles in their
// tile, of the tiles in their segment, and of the segments. There are at most 1,024 segments, so a segment is
// one tile unless the filter is NESTED. The cut depends on the number of particles alone, and so do the bits.
#pragma once
#include "filter/moments.cuh"
#include "filter/resampling.cuh"

constexpr int MOST_PARTS = PARTS_EACH * THREADS;  // in a rung above the particles'

// Steps use two sets of scratch in turn, so one barrier a step is enough. Residual resampling adds two more,
// which take over the room of the first two's particle rungs.
constexpr int SETS = RESIDUAL ? 4 : 2;

// Ranks the `n` parts: ends[k] is the share of the weight through part k, in units of 2^-63. Every thread calls it
// and gets the whole's Mass. Two barriers, the second after `ends` is written.
__device__ __forceinline__ Mass rank(const Job& job, const Mass* parts, int n, u64* ends, WarpMass<u64>* warps) {
  const int first = threadIdx.x * PARTS_EACH, n_warps = (n + 32 * PARTS_EACH - 1) / (32 * PARTS_EACH);
  const real counts_per_weight = job.sizes.counts_per_weight;
  const bool busy = agreed(warp_index() < n_warps);
  u64 cdf[PARTS_EACH];
  if (busy) {
    Mass own[PARTS_EACH];
    real exponent = LOWEST, squares = 0;
#pragma unroll
    for (int k = 0; k < PARTS_EACH; ++k) {
      own[k] = first + k < n ? parts[first + k] : Mass{LOWEST, 0, 0};
      exponent = fmax(exponent, own[k].exponent);
    }
    exponent = top_exponent(exponent);
#pragma unroll
    for (int k = 0; k < PARTS_EACH; ++k) {
      const real scale = scale_of(drop_between(exponent, own[k].exponent));
      cdf[k] = (u64)(own[k].weight * scale * counts_per_weight);
      squares = fma(own[k].squares * scale, scale, squares);
    }
    const WarpMass<u64> mass = {exponent, warp_sum(squares), accumulate_in_warp(cdf)};
    if (lane_index() == 0) warps[warp_index()] = mass;
  }
  __syncthreads();
  const Pooled<u64> pooled = pool_warps(warps, n_warps, job.sizes.weight_per_count);
  if (busy) {
    const double stretch = plain_quotient(0x1p63, (double)pooled.total);
#pragma unroll
    for (int k = 0; k < PARTS_EACH; ++k) {
      const u64 through = pooled.in_block(cdf[k]);
      if (first + k < n) ends[first + k] = through == pooled.total ? WHOLE : min((u64)((double)through * stretch), WHOLE);
    }
  }
  __syncthreads();
  return pooled.mass;
}

// Pools the moments of `n` ranked parts, which lie in columns `stride` apart. Callers as in `pool_moments`.
template <class Write>
__device__ __forceinline__ void pool_ranked_moments(const real* moments, i64 stride, const u64* ends, int n, int worker,
                                                    int workers, Write write) {
  const auto sum = [&](auto term) {
    real total = 0;
#pragma unroll 4
    for (int part = lane_index(); part < n; part += 32) {
      const real share = (real)(ends[part] - (part ? ends[part - 1] : 0)) * real(0x1p-63), value = term(part);
      total += share > 0 ? share * value : 0;
    }
    return warp_sum(total);
  };
  pool_moments(worker, workers, sum, [&](int part, int column) { return moments[column * stride + part]; }, write);
}

// The first of `n` parts whose end lies past `position`, as the last one's must. TOGETHER, all of a warp's lanes
// look for one position, 33 ways at a time; that number keeps their reads in different banks.
template <bool TOGETHER, class End>
__device__ __forceinline__ int search_parts(End end, int n, u64 position) {
  int low = 0;
  if (TOGETHER) {
    const auto passed = [&](int part) { return __popc(__ballot_sync(ALL_LANES, end(min(part, n - 1)) <= position)); };
    if (n > 33) low = 33 * passed(33 * lane_index() + 32);
    return low + passed(low + lane_index());
  }
  for (; n > 1; n -= n / 2)
    if (end(low + n / 2 - 1) <= position) low += n / 2;
  return low;
}

// The positions that belong to a tile, or to a segment.
struct Bracket {
  int index;
  u64 begin, end;
};

template <bool TOGETHER, class End>
__device__ __forceinline__ Bracket bracket_among(End end, int n, u64 begin, u64 position) {
  const int part = search_parts<TOGETHER>(end, n, position);
  return {part, part ? end(part - 1) : begin, end(part)};
}

// The particles' rung holds fractions of their tile's weight, with infinity in place of the whole of it.
// A tile's are laid out chunk by chunk, with the threads side by side in each, so that a warp moves whole lines.
constexpr int CHUNK = ITEMS * sizeof(real) > 16 ? 16 / sizeof(real) : ITEMS, CHUNKS = ITEMS / CHUNK;
typedef Packed<real, CHUNK> Chunk;

__device__ __forceinline__ int rung_index(u32 place) { return (place % ITEMS / CHUNK * THREADS + place / ITEMS) * CHUNK + place % CHUNK; }

// A thread's: through the places from threadIdx.x * ITEMS on, and at(-1) before them.
struct Fractions {
  real below;
  Chunk chunks[CHUNKS];

  __device__ __forceinline__ real at(int i) const { return i < 0 ? below : chunks[i / CHUNK].values[i % CHUNK]; }
};

// Brings back into [0, 1) a goal that rounding has put outside.
__device__ __forceinline__ real below_one(real goal) {
  constexpr real HIGHEST = 1 - COUNT_UNIT / 2;
  return SINGLE ? fminf(__saturatef(goal), HIGHEST) : goal < 0 ? 0 : goal < 1 ? goal : HIGHEST;
}

// One set of a team's scratch.
struct Ladder {
  const Job& job;
  int team, set;

  __device__ __forceinline__ int slot() const { return team * SETS + set; }
  __device__ __forceinline__ real* cdf(int tile) const { return job.scratch.cdf + (i64)((team * 2 + set % 2) * job.sizes.tiles + tile) * TILE; }
  __device__ __forceinline__ u64* tile_ends() const { return job.scratch.tile_ends + slot() * job.sizes.tiles; }
  __device__ __forceinline__ Mass* tile_masses() const { return (Mass*)job.scratch.tile_masses + slot() * job.sizes.tiles; }
  __device__ __forceinline__ Mass* segment_masses() const { return (Mass*)job.scratch.segment_masses + slot() * job.sizes.segments; }
  __device__ __forceinline__ real* tile_moments() const { return job.scratch.tile_moments + (i64)(slot() * job.sizes.tiles) * COLUMNS; }
  __device__ __forceinline__ real* segment_moments() const { return job.scratch.segment_moments + (i64)(slot() * job.sizes.segments) * COLUMNS; }

  // Every thread of the block calls these three.
  __device__ __forceinline__ void write_mass(int tile, const Tally& tally) const {
    if (threadIdx.x == 0) tile_masses()[tile] = tally.mass;
  }

  __device__ __forceinline__ void write_cdf(int tile, const Tally& tally) const {
    const real factor = quotient(real(1), (real)tally.total);
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) {
      Chunk chunk;
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) {
        const Count sum = tally.cdf.values[c * CHUNK + i];
        chunk.values[i] = sum == tally.total ? infinity() : (real)sum * factor;
      }
      ((Chunk*)cdf(tile))[c * THREADS + threadIdx.x] = chunk;
    }
  }

  __device__ __forceinline__ Fractions read_cdf(int tile) const {
    const Chunk* own = (const Chunk*)cdf(tile) + threadIdx.x;
    Fractions fractions;
#pragma unroll
    for (int c = 0; c < CHUNKS; ++c) fractions.chunks[c] = own[c * THREADS];
    fractions.below = threadIdx.x ? own[(CHUNKS - 1) * THREADS - 1].values[CHUNK - 1] : 0;
    return fractions;
  }

  // Where a tile's positions end, given its segment's.
  __device__ __forceinline__ u64 end_of(int tile, Bracket segment) const {
    const u64 share = tile_ends()[tile];
    return share == WHOLE ? segment.end : segment.begin + __umul64hi(2 * share, segment.end - segment.begin);
  }

  // The tile that owns a position; never one without weight. `ends` is the segments' rung.
  template <bool TOGETHER>
  __device__ __forceinline__ Bracket bracket(const u64* ends, u64 position) const {
    position = min(position, WHOLE - 1);
    const Bracket segment = bracket_among<TOGETHER>([&](int k) { return ends[k]; }, job.sizes.segments, 0, position);
    if (!NESTED) return segment;
    const int first = segment.index * job.sizes.segment_tiles;
    const auto end = [&](int k) { return end_of(first + k, segment); };
    Bracket tile = bracket_among<TOGETHER>(end, min(job.sizes.segment_tiles, job.sizes.tiles - first), segment.begin, position);
    tile.index += first;
    return tile;
  }

  // The tile that lies as many past `first` as the caller's lane. Past the last, it is empty. All lanes call it.
  __device__ __forceinline__ Bracket along_lanes(const u64* ends, Bracket first) const {
    const int tile = min(first.index + lane_index(), job.sizes.tiles - 1);
    const int segment = NESTED ? (u32)tile / (u32)job.sizes.segment_tiles : tile;
    const u64 end = NESTED ? end_of(tile, {segment, segment ? ends[segment - 1] : 0, ends[segment]}) : ends[tile];
    const u64 begin = __shfl_up_sync(ALL_LANES, end, 1);
    return {tile, lane_index() ? begin : first.begin, end};
  }

  // The particle that owns a position, found by one thread alone.
  __device__ __forceinline__ int find(const u64* ends, u64 position) const {
    const Bracket tile = bracket<false>(ends, position);
    const real goal = below_one(quotient((real)(position - tile.begin), (real)(tile.end - tile.begin)));
    const real* sums = cdf(tile.index);
    u32 found = 0;
#pragma unroll
    for (int half = TILE / 2; half; half /= 2) step_if_passed(found, rung_index(half), sums[found + rung_index(half - 1)], goal);
    return tile.index * TILE + found / CHUNK % THREADS * ITEMS + found / (CHUNK * THREADS) * CHUNK + found % CHUNK;
  }
};
