// The four schemes of Douc, Cappe and Moulines (2005) give each new particle a position on the CDF of the old weights.
// A position is a fraction of their total, in units of 2^-63. The ancestor is the first particle whose CDF exceeds it.
#pragma once
#include "filter/step_values.cuh"
#include "filter/weights.cuh"

constexpr u64 CDF_ONE = 1ull << 63;

// In an ordered scheme the positions rise with the new particle's index.
constexpr bool ORDERED = SCHEME == Scheme::SYSTEMATIC || SCHEME == Scheme::STRATIFIED;

// Residual resampling searches two CDFs: of the whole copies, and of what remains of the weights.
constexpr bool RESIDUAL = SCHEME == Scheme::RESIDUAL;
constexpr int COPIES = 0, REMAINDERS = 1;

// The positions of a thread's items, from the draws of step k.
struct SlotPositions {
  u32 offsets[ITEMS];   // within an item's own stratum, in units of 2^-32 of it
  u64 anywhere[ITEMS];  // for an item that is drawn independently
  u64 spacing;          // the width of a stratum
  int copied;           // how many new particles are whole copies

  __device__ __forceinline__ SlotPositions(const Arguments& args, TileIndex where, int k, Step step, int copied)
      : copied(copied) {
    spacing = RESIDUAL ? (u64)(0x1p63 / max(copied, 1)) : args.sizes.spacing;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) offsets[i] = RESIDUAL ? 0x80000000u : step.uniform;
    if constexpr (SCHEME != Scheme::SYSTEMATIC)
      draw(stream_of(args, RESAMPLING_DRAWS, where.index(0), k, where.filter));
  }

  __device__ __forceinline__ void draw(FilterStream stream) {
#pragma unroll
    for (int first = 0; first < ITEMS; first += 4) {
      const Words high = stream.next(), low = stream.next();
      const u32 highs[] = {high.x, high.y, high.z, high.w}, lows[] = {low.x, low.y, low.z, low.w};
#pragma unroll
      for (int i = 0; i < 4 && i < ITEMS; ++i) {
        if (ORDERED) offsets[first + i] = highs[i];
        else anywhere[first + i] = ((u64)highs[i] << 32 | lows[i]) >> 1;
      }
    }
  }

  __device__ bool is_remainder(int index) const { return RESIDUAL && index >= copied; }

  // Rounding may put the last particle's position at CDF_ONE or just past it, in filters of more than 2^15.
  __device__ __forceinline__ u64 position(int item, int index) const {
    if (SCHEME == Scheme::MULTINOMIAL || is_remainder(index)) return anywhere[item];
    return (u32)index * spacing + __umul64hi(spacing, (u64)get_item(offsets, item) << 32);
  }

  // The same position on a fixed-point CDF that ends at `total`. It lies below that end for any index.
  __device__ __forceinline__ Fixed goal(int item, int index, Fixed total) const {
    if (SCHEME == Scheme::MULTINOMIAL || is_remainder(index)) return __umul64hi(2 * anywhere[item], total);
    constexpr int FRACTION_BITS = 64 - 8 * sizeof(Fixed);
    const u64 stride = __umul64hi(2 * spacing, (u64)total << FRACTION_BITS);
    const u64 exact = (u32)index * stride + __umul64hi(stride, (u64)offsets[item] << 32);
    return min((Fixed)(exact >> FRACTION_BITS), total - 1);
  }
};

// bytes += step, if sum <= goal. Spelt out for 32 bits, where the compiler would select and then add.
template <class T>
__device__ __forceinline__ void step_if_passed(u32& bytes, u32 step, T sum, T goal) {
  if (sum <= goal) bytes += step;
}
#ifdef __CUDA_ARCH__
__device__ __forceinline__ void step_if_passed(u32& bytes, u32 step, u32 sum, u32 goal) {
  asm("{.reg .pred passed; setp.le.u32 passed, %2, %3; @passed add.u32 %0, %0, %1;}"
      : "+r"(bytes)
      : "r"(step), "r"(sum), "r"(goal));
}
__device__ __forceinline__ void step_if_passed(u32& bytes, u32 step, float sum, float goal) {
  asm("{.reg .pred passed; setp.le.f32 passed, %2, %3; @passed add.u32 %0, %0, %1;}"
      : "+r"(bytes)
      : "r"(step), "f"(sum), "f"(goal));
}
#endif

// For each goal: the first of TILE values, from cdf[found] on, that exceeds it, as the last must.
// `cdf` is in shared memory. Stepping through addresses saves adding the array's own at every read.
template <int COUNT, class T>
__device__ __forceinline__ void search_tiles(const T* cdf, const T (&goals)[COUNT], int (&found)[COUNT]) {
  const u32 origin = __cvta_generic_to_shared(cdf);
  const auto at = [&](u32 bytes) { return (const T*)__cvta_shared_to_generic(bytes); };
  u32 bytes[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) bytes[i] = origin + found[i] * sizeof(T);
#pragma unroll
  for (int half = TILE / 2; half; half /= 2) {
    T sums[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = at(bytes[i])[half - 1];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) step_if_passed(bytes[i], half * (u32)sizeof(T), sums[i], goals[i]);
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) found[i] = (bytes[i] - origin) / (u32)sizeof(T);
}

// Scans the tile's whole copies, or its remainders. Callers and barriers as in `scan_tile`.
__device__ __forceinline__ TileScan scan_residual(const Tile& tile, WeightStats stats, int which,
                                                  ScanStorage& scan_storage) {
  constexpr real SLACK = 1 + 16 * FIXED_UNIT;  // so that a weight that is whole but for rounding counts as whole
  real weights[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const real expected = quotient(weight_of(tile.log_weights[i] - stats.exponent), stats.mean_weight);
    const real copies = floor(expected * SLACK);
    weights[i] = which == COPIES ? copies : fmax(expected - copies, real(0));
  }
  const int exponent = 32 - __clz((int)warp_max(largest(weights)));
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) weights[i] *= scale_of(exponent);
  return scan_tile(weights, (real)exponent, scan_storage, [](real) {});
}

// How many new particles are whole copies. If rounding has left no remainders to draw from, all of them are.
__device__ __forceinline__ int count_copied(const Arguments& args, WeightSum copies, WeightSum remainders) {
  const int particles = args.sizes.particles;
  return remainders.weight >= real(0.5) ? min(particles, (int)rint(copies.weight / scale_of((int)copies.exponent)))
                                        : particles;
}
