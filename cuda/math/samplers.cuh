// The four draws from which the others are composed, for T float or double. `cupf/ir/numpy_samplers.py` holds
// their twins. Each takes what it needs from the particle's own stream, always ends, and gives NaN outside its domain.
// Plain C++: any thread may call anything here, and g++ builds it for the tests.
#pragma once
#include "math/sampling_counts.cuh"

namespace sampling {

template <class T>
struct NormalAndUniform {
  T normal, uniform;
};

template <class T>
__device__ __forceinline__ NormalAndUniform<T> normal_and_uniform(Stream& stream) {
  T normal, unused;
  Words words = stream.next();
  if constexpr (sizeof(T) == 4) {
    normal_pair(words.x, words.y, normal, unused);
  } else {
    normal_pair(words, normal, unused);
    words = stream.next();
  }
  return {normal, fine_uniform<T>(words.z, words.w)};
}

// Marsaglia and Tsang 2000: a gamma draw of shape d + 1/3 is d (1 + t)^3. Returns 3 log(1 + t).
template <class T>
__device__ __forceinline__ T log_gamma_factor(Stream& stream, T d) {
  const T spread = quick_ratio(T(1) / 3, sqrt(d));
#pragma unroll 1
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const NormalAndUniform<T> drawn = normal_and_uniform<T>(stream);
    const T t = spread * drawn.normal;
    if (t <= -1) continue;
    const T v = quick_ratio(t, 2 + t), excess = atanh_excess(v);
    const T remainder = 2 * v * excess + t * t * (v / 2 - t * (T(1) / 3));  // log(1 + t) - t + t^2 / 2 - t^3 / 3
    if (quick_log(drawn.uniform) <= 3 * (d * remainder)) return 6 * v * (1 + excess);
  }
  return 0;
}

template <class T>
__device__ __noinline__ Drawn<double> draw_log_gamma(Stream stream, T shape) {
  const T shift = shape < 1 ? T(2) / 3 : T(-1) / 3, d = shape + shift;
  T varying = log_gamma_factor(stream, d);
  if (shape < 1) {  // Gamma(a) is Gamma(a + 1) U^(1/a) (Stuart 1962), and a tiny shape needs U finest next to 1
    const Words words = stream.next();
    varying += log1p(-fine_uniform<T>(words.x, words.y)) / shape;
  }
  // A float logarithm's error would show beside the narrow spread of a large shape.
  const double log_d = sizeof(T) == 4 && shape < 1024 ? (double)log(d) : log((double)shape + (double)shift);
  return {log_d + (double)varying, stream.counter.x};
}

// Best and Fisher 1979. Their wrapped Cauchy proposal is drawn as the tangent of half the angle, not as its cosine,
// which would round to 1 at a large kappa.
template <class T>
__device__ __noinline__ Drawn<T> draw_von_mises(Stream stream, T kappa) {
  const T least = T(0.5) + T(0.25) / (sqrt(T(0.25) + kappa * kappa) + kappa);  // their c at the angle 0
  const T width = sqrt(least / 2) / sqrt(least / 2 + kappa), gain = kappa * width * width * 2;
  T tangent = 0;
  Words words = {};
#pragma unroll 1
  for (int attempt = 0; attempt < MAX_ATTEMPTS; ++attempt) {
    const Candidate<T> candidate = draw_candidate<T>(stream, words, attempt);
    T sine, cosine;
    if constexpr (sizeof(T) == 4) sincospif(candidate.across, &sine, &cosine);
    else sincospi(candidate.across, &sine, &cosine);
    const T narrowed = width * sine;
    const T c = least + quick_ratio(gain * sine * sine, cosine * cosine + narrowed * narrowed);
    if (quick_log(candidate.height) - quick_log(c) < 1 - c) {
      tangent = narrowed / cosine;
      break;
    }
  }
  return {2 * atan(tangent), stream.counter.x};
}

}  // namespace sampling

// Successes in n trials. n is whole, and no larger than T can count to: 2^24 or 2^53.
template <class T>
__device__ __forceinline__ T sample_binomial(Stream& stream, T n, T p) {
  const T largest = sizeof(T) == 4 ? T(0x1p24) : T(0x1p53);
  if (!(n >= 0 && n <= largest && n == floor(n) && p >= 0 && p <= 1)) return not_a_number<T>();
  const T rarer = fmin(p, 1 - p), mean = n * rarer;
  const T count = mean > 0 ? sampling::draw_count(stream, n, rarer, mean).taken_from(stream) : T(0);
  return p > T(0.5) ? n - count : count;
}

// A Poisson count, rounded to T.
template <class T>
__device__ __forceinline__ T sample_poisson(Stream& stream, T mean) {
  if (!sampling::finite_from_zero(mean)) return not_a_number<T>();
  return mean > 0 ? sampling::draw_count(stream, infinity<T>(), T(0), mean).taken_from(stream) : T(0);
}

// The logarithm of a gamma draw of unit scale, always in double.
template <class T>
__device__ __forceinline__ double sample_log_gamma(Stream& stream, T shape) {
  if (!sampling::finite_from_zero(shape)) return not_a_number<double>();
  return shape > 0 ? sampling::draw_log_gamma(stream, shape).taken_from(stream) : -infinity<double>();
}

// An angle from -pi to pi, centred on 0.
template <class T>
__device__ __forceinline__ T sample_von_mises(Stream& stream, T kappa) {
  if (!sampling::finite_from_zero(kappa)) return not_a_number<T>();
  return sampling::draw_von_mises(stream, kappa).taken_from(stream);
}
