// Weighted moments of the model's features. A warp takes its own about its own mean, and parts are pooled by the
// law of total variance (Chan, Golub and LeVeque 1983), so a state far from zero loses nothing.
#pragma once
#include "filter/weights.cuh"

using model::FEATURES;

// The moments lie in columns: the means, then the variances or the covariance's lower triangle.
constexpr int MEAN = 1, VARIANCE = 2, COVARIANCE = 3;  // values of MOMENTS
constexpr int PRODUCTS = MOMENTS == COVARIANCE ? FEATURES * (FEATURES + 1) / 2 : MOMENTS == VARIANCE ? FEATURES : 0;
constexpr int N_MOMENTS = MOMENTS ? FEATURES + PRODUCTS : 0;

struct Pair {
  int first, second;
};

// The two features whose product has that index.
__device__ __forceinline__ Pair pair_of(int product) {
  if (MOMENTS == VARIANCE) return {product, product};
  // For a state in registers it is counted, not solved for, so that the compiler can do it.
  constexpr bool SOLVED = WIDE || model::INDEXES_MEMORY;
  int row = SOLVED ? (int)((sqrt(8.0 * product + 1) - 1) / 2) : 0;
#pragma unroll
  for (int next = 1; next < (SOLVED ? 0 : FEATURES); ++next) row += next * (next + 1) / 2 <= product;
  return {row, product - row * (row + 1) / 2};
}

// In shared memory. An odd length keeps the warps' columns in different banks.
struct WarpMoments {
  real of[WARPS][WIDE ? 1 : N_MOMENTS | 1];
};

// Writes the warp's moments to `out`. All lanes call it, with `weights` that sum to `total` over the warp.
__device__ __forceinline__ void warp_moments(const Tile& tile, const real (&weights)[ITEMS], real total, real* out) {
  real features[ITEMS][FEATURES];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
#pragma unroll OVER_STATE
    for (int d = 0; d < FEATURES; ++d) features[i][d] = model::feature(tile.x[i], nullptr, d);
  const auto weighted = [&](auto value) {
    real sum = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (weights[i] > 0) sum = fma(weights[i], value(features[i]), sum);  // a weightless state may be infinite
    return sum;
  };
  const real factor = total > 0 ? quotient(real(1), total) : 0;
  warp_sums<FEATURES, OVER_STATE / 4>([&](int d) { return weighted([&](const real* f) { return f[d]; }); }, factor, out);
  if constexpr (PRODUCTS > 0) {
    __syncwarp();
#pragma unroll OVER_STATE
    for (int d = 0; d < FEATURES; ++d) {
      const real mean = out[d];
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) features[i][d] -= mean;
    }
    const auto product = [&](int k) {
      const Pair pair = pair_of(k);
      return weighted([&](const real* f) { return f[pair.first] * f[pair.second]; });
    };
    warp_sums<PRODUCTS + !PRODUCTS, OVER_STATE / 4>(product, factor, out + FEATURES);
  }
}

// Weighs a tile, and leaves each warp's moments in `moments`. Every thread calls it. Barriers as in `scan_tile`.
__device__ __forceinline__ TileScan weigh(const Tile& tile, ScanStorage& scan_storage, WarpMoments& moments) {
  const real exponent = fmax(top_exponent(ceil(largest(tile.log_weights))), LOWEST);
  real weights[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) weights[i] = weight_of(tile.log_weights[i] - exponent);
  return scan_tile(weights, exponent, scan_storage, [&](real total) {
    if constexpr (N_MOMENTS > 0 && !WIDE) warp_moments(tile, weights, total, moments.of[warp_index()]);
  });
}

// Pools the moments of parts. Warp number `worker` of `workers` takes its turn at the columns, and its first lane
// calls write(column, value). sum(term) is the sum over the parts of their fraction of the weight times term(part).
template <class Sum, class Moment, class Write>
__device__ __forceinline__ void pool_moments(int worker, int workers, Sum sum, Moment moment, Write write) {
  const auto mean = [&](int feature) { return sum([&](int part) { return moment(part, feature); }); };
#pragma unroll 1
  for (int turn = worker; warp_uniform(turn < (MOMENTS == MEAN ? FEATURES : PRODUCTS)); turn += workers) {
    const Pair pair = MOMENTS == MEAN ? Pair{turn, turn} : pair_of(turn);
    const real first = mean(pair.first), second = MOMENTS == COVARIANCE ? mean(pair.second) : first;
    if (lane_index() == 0 && pair.first == pair.second) write(pair.first, first);
    if (MOMENTS == MEAN) continue;
    const real product = sum([&](int part) {
      return fma(moment(part, pair.first) - first, moment(part, pair.second) - second, moment(part, FEATURES + turn));
    });
    if (lane_index() == 0) write(FEATURES + turn, product);
  }
}

// The moments of the whole tile. Every thread calls it after `weigh`, and before the next barrier.
template <class Write>
__device__ __forceinline__ void pool_warp_moments(const WarpMoments& moments, const TileScan& scan, Write write) {
  const auto sum = [&](auto term) {
    return warp_sum<WARPS>(scan.fraction > 0 ? scan.fraction * term(lane_index() % WARPS) : 0);
  };
  pool_moments(
      warp_index(), blockDim.x / 32, sum, [&](int warp, int column) { return moments.of[warp][column]; }, write);
}
