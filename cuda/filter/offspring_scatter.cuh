// Systematic and stratified resampling without a search: each old particle marks the first place of the new tile that
// it owns, and a running maximum carries the marks over the other places. Murray, Lee and Jacob (2016) compare
// ways to resample in parallel.
#pragma once
#include "filter/resampling.cuh"

// A reach is how far into the new tile a running sum of weights extends, in units of 2^-POINT places.
// The 14 bits above the point hold the places of two tiles, as the factor in `mark_whole` needs.
constexpr int COUNT_BITS = 8 * sizeof(Count), POINT = COUNT_BITS - 14;
static_assert(TILE <= 4096, "twice the longest reach must fit a Count");

typedef Packed<int, ITEMS> Owners;

// In shared memory. A reach may pass the tile's end by rounding, so each array has room to spare.
struct Marks {
  Owners owners[ORDERED ? THREADS + 1 : 1];  // 0 where there is no mark
  u32 offsets[SCHEME == Scheme::STRATIFIED ? TILE + 1 : 1];

  // Every thread calls it once, before a barrier; `collect` leaves the marks cleared.
  __device__ __forceinline__ void clear() {
    if (ORDERED) owners[threadIdx.x] = Owners{};
  }

  // Every thread calls it, and gets the index of the ancestor of each item. A barrier must follow the marking,
  // and another must pass before the next.
  __device__ __forceinline__ void collect(int (&ancestors)[ITEMS]) {
    Owners own = owners[threadIdx.x];
    int last = own.values[0];
#pragma unroll
    for (int i = 1; i < ITEMS; ++i) last = max(last, own.values[i]);
    const u32 marked_below = __ballot_sync(ALL_LANES, last > 0) & (1u << lane_index()) - 1;
    const int nearest = __shfl_sync(ALL_LANES, last, 31 - __clz(marked_below));
    int owner = marked_below ? nearest : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) own.values[i] = owner = max(owner, own.values[i]);
    if (ITEMS > 1) {
      owners[threadIdx.x] = own;
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) ancestors[i] = ITEMS > 1 ? ((const int*)owners)[place(i)] : owner;
    __syncwarp();
    clear();
  }
};

struct Marker {
  Marks& marks;
  u32 uniform;

  // Every thread makes one. Stratified resampling takes a barrier here.
  __device__ __forceinline__ Marker(Marks& marks, const Targets& targets) : marks(marks), uniform(targets.offsets[0]) {
    if constexpr (SCHEME == Scheme::STRATIFIED) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) marks.offsets[place(i)] = targets.offsets[i];
      __syncthreads();
    }
  }

  // Never less for a longer reach. An offset stands for the middle of its 2^-32 of a place.
  __device__ __forceinline__ u32 places_within(Count reach) const {
    const u32 offset = SCHEME == Scheme::STRATIFIED ? marks.offsets[reach >> POINT] : uniform;
    return (reach + (Count)(((u64)~offset << 32 | 1u << 31) >> (64 - POINT))) >> POINT;
  }

  // Marks for the ITEMS particles from `first` on. reach(i) is that of particle first + i, for i from -1.
  template <class Reach>
  __device__ __forceinline__ void mark(int first, Reach reach) const {
    int* owners = (int*)marks.owners;
    u32 begins[ITEMS + 1];
    begins[0] = places_within(reach(-1));
    begins[ITEMS] = places_within(reach(ITEMS - 1));
    if (begins[0] == begins[ITEMS]) return;
#pragma unroll
    for (int i = 1; i < ITEMS; ++i) begins[i] = places_within(reach(i - 1));
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (begins[i] < begins[i + 1]) owners[begins[i]] = first + i;

    // Each warp's first place gets a mark too, so that no warp needs another's.
    constexpr u32 RUN = 32 * ITEMS;
#pragma unroll 1
    for (u32 start = (begins[0] + RUN - 1) / RUN * RUN; start < begins[ITEMS]; start += RUN) {
      int owner = first;
#pragma unroll
      for (int i = 1; i < ITEMS; ++i) owner = begins[i] <= start ? first + i : owner;
      owners[start] = owner;
    }
  }
};

__device__ __forceinline__ u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
__device__ __forceinline__ u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// Marks for a tile that is the whole filter. The factor is raised past the quotient's error and then rounded up,
// so the total reaches the last place.
__device__ __forceinline__ void mark_whole(Marker marker, const Tally& tally, int particles) {
  constexpr double UNIT = (double)(Count(1) << POINT) * (SINGLE ? 0x1p32 : 0x1p64) * (1 + 0x1p-48);
  const int spare_bits = SINGLE ? __clz(tally.total) : __clzll(tally.total);
  const Count factor = (Count)plain_quotient(particles * UNIT, (double)(tally.total << spare_bits)) + 1;
  marker.mark(threadIdx.x * ITEMS, [&](int i) { return high_product((i < 0 ? tally.below : tally.cdf.values[i]) << spare_bits, factor); });
}
