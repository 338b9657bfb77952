// Binomial counts with p up to 1/2. A Poisson count is their limit: p is 0 and n infinite. Plain C++.
#pragma once
#include "math/sampling_math.cuh"

namespace sampling {

// Under this mean a warp ends a search sooner than its unluckiest thread ends a rejection loop.
constexpr int SEARCH_BELOW = 32;
// Such a count passes this with a chance under 1e-19.
constexpr int SEARCH_LIMIT = 96;

// Inversion by sequential search (Kachitvichyanukul and Schmeiser 1988), for a mean under SEARCH_BELOW.
template <class T>
__device__ __forceinline__ T count_by_search(Stream& stream, T n, T p, T mean) {
  const T inverse_q = quick_ratio(T(1), 1 - p), inverse_sum = quick_ratio(T(1), 2 - p);
  const T log_zero = -2 * mean * inverse_sum * (1 + atanh_series(p * inverse_sum));  // n log(1 - p)
  const T zero = exp(log_zero), positive = -expm1(log_zero);

  // Of the outcomes zero and positive, the rarer takes the uniform's low end, where it is finest.
  Words words = stream.next();
  T position = fine_uniform<T>(words.x, words.y) - (zero < positive ? zero : 0);
  if (zero < positive ? position < 0 : position >= positive) return 0;

  // The masses are shrunk by more than rounding can add, so they never crowd out the tail. A position beyond them
  // all is drawn again, which undoes the shrinking exactly.
  const T shrink = sizeof(T) == 4 ? T(1 - 0x1p-14) : T(1 - 0x1p-40);
  // Mass k + 1 is mass k times (rate - odds k) / (k + 1). The position is multiplied by k + 1 instead, which saves
  // the division, and both by `unit`, which keeps them in range.
  const T unit = T(1) / SEARCH_BELOW, rate = mean * inverse_q, odds = p * inverse_q;
  const T last = fmin(n, T(SEARCH_LIMIT)) * unit;
#pragma unroll 1
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    T mass = zero * rate * shrink, count = unit;
    while (position >= mass && count < last) {
      position -= mass;
      mass *= rate * unit - odds * count;
      count += unit;
      position *= count;
    }
    if (position < mass) return count * SEARCH_BELOW;
    words = stream.next();
    position = fine_uniform<T>(words.x, words.y) * positive;
  }
  return floor(mean);
}

// log Gamma(x) less Stirling's formula.
template <class T>
__device__ __forceinline__ T stirling_error(T x) {
  const T inverse = quick_ratio(T(1), x), square = inverse * inverse;
  return inverse * (T(1) / 12 - square * (T(1) / 360 - square * (T(1) / 1260 - square * (T(1) / 1680))));
}

// log(Gamma(x + step) / Gamma(x)) - step log(x), with no term larger than the result. 0 for an infinite x.
template <class T>
__device__ __forceinline__ T log_gamma_bend(T x, T step) {
  const T v = quick_ratio(step, 2 * x + step), excess = atanh_excess(v);
  return step * (v + (1 + v) * excess) - v * (1 + excess) + (stirling_error(x + step) - stirling_error(x));
}

// Transformed rejection with squeeze, BTRS (Hoermann 1993), for a mean of at least SEARCH_BELOW. It works with the
// step from the mode, which stays exact where the count itself is rounded. The true mean is `mean + mean_error`.
template <class T>
__device__ __forceinline__ T count_by_rejection(Stream& stream, T n, T p, T mean, T mean_error) {
  const T whole = floor(mean), fraction = mean - whole + mean_error, carry = floor(fraction + p);
  const T mode = whole + carry, mean_from_mode = fraction - carry, room = n - mode;

  const T deviation = sqrt(mean * (1 - p)), b = T(1.15) + T(2.53) * deviation, inverse_b = quick_ratio(T(1), b);
  const T a = T(-0.0873) + T(0.0248) * b + T(0.01) * p;
  const T alpha = (T(2.83) + T(5.1) * inverse_b) * deviation, squeeze = T(0.92) - T(4.2) * inverse_b;

  // log((room + 1) p / ((mode + 1) (1 - p))): what the log-mass gains a step, its bend aside.
  const T gap = mean_from_mode + 2 * p - 1, v = quick_ratio(gap, 2 * (mode + 1) * (1 - p) + gap);
  const T slope = 2 * v * (1 + atanh_series(v));

  Words words = {};
#pragma unroll 1
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const Candidate<T> candidate = draw_candidate<T>(stream, words, attempt);
    const T edge = T(0.5) - fabs(candidate.across), inverse_edge = quick_ratio(T(1), edge);
    const T step = floor((2 * a * inverse_edge + b) * candidate.across + (mean_from_mode + T(0.5)));
    if (edge >= T(0.07) && candidate.height <= squeeze) return mode + step;
    if (!(edge > 0 && step >= -mode && step <= room)) continue;
    const T log_height = quick_log(quick_ratio(candidate.height * alpha, a * inverse_edge * inverse_edge + b));
    if (log_height <= step * slope - log_gamma_bend(mode + 1, step) - log_gamma_bend(room + 1, -step))
      return mode + step;
  }
  return mode;
}

// One body for both families, so that a model which uses both compiles it once.
template <class T>
__device__ __noinline__ Drawn<T> draw_count(Stream stream, T n, T p, T mean) {
  T count;
  if (mean < SEARCH_BELOW) count = count_by_search(stream, n, p, mean);
  else count = count_by_rejection(stream, n, p, mean, p > 0 ? fma(n, p, -mean) : T(0));
  return {count, stream.counter.x};
}

}  // namespace sampling
