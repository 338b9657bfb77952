// The operations of a model that <math.h> lacks or defines otherwise than NumPy, for T float or double.
// `cupf/ir/operations.py` lists them beside their twins. Plain C++: any thread may call anything here.
#pragma once
#include "math/types.cuh"

namespace operations {

// These three give NaN for NaN.
template <class T>
__device__ __forceinline__ T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <class T>
__device__ __forceinline__ T maximum(T a, T b) { return a > b || a != a ? a : b; }

template <class T>
__device__ __forceinline__ T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x; }

template <class T>
__device__ __forceinline__ T power(T base, T exponent) {
  return exponent == T(0.5) ? sqrt(base) : pow(base, exponent);
}

// With the sign of the divisor.
template <class T>
__device__ __forceinline__ T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// The quotient that goes with `remainder`. It is not floor(a / b): 1 // 0.1 is 9.
template <class T>
__device__ __forceinline__ T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b), quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(T(0), a / b);
  const T below = floor(quotient);
  return quotient - below > T(0.5) ? below + 1 : below;
}

template <class T>
__device__ __forceinline__ T logaddexp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <class T>
__device__ __forceinline__ T gammaln(T x) { return x == -infinity() ? x : lgamma(x); }

template <class T>
__device__ __forceinline__ T expit(T x) { return 1 / (1 + exp(-x)); }

template <class T>
__device__ __forceinline__ T logit(T p) { return p < T(0.25) ? log(p / (1 - p)) : log1p((2 * p - 1) / (1 - p)); }

template <class T>
__device__ __forceinline__ T ndtr(T x) { return erfc(x * T(-0.7071067811865476)) / 2; }

// Far to the left, where erfc underflows, by the asymptotic series (Abramowitz and Stegun 26.2.12).
template <class T>
__device__ __forceinline__ T log_ndtr(T x) {
  constexpr int FAR = sizeof(T) == 4 ? -10 : -30;
  if (x > 0) return log1p(-ndtr(-x));
  if (!(x < FAR)) return log(ndtr(x));
  const T step = 1 / (x * x);
  T series = 1;
#pragma unroll
  for (int odd = 13; odd > 0; odd -= 2) series = 1 - odd * step * series;
  return x * T(-0.5) * x - log(-x / series) - T(0.9189385332046728);
}

// exp(-|x|) I0(x), by the power series or the asymptotic one (Abramowitz and Stegun 9.6.12 and 9.7.1).
template <class T>
__device__ T i0e(T x) {
  constexpr int FAR = sizeof(T) == 4 ? 10 : 20, TERMS = sizeof(T) == 4 ? 18 : 36;
  x = fabs(x);
  const bool far = x > FAR;
  const T step = far ? T(0.125) / x : x * x / 4;
  T sum = 1;
#pragma unroll
  for (int k = TERMS; k > 0; --k) sum = 1 + sum * step * (far ? T((2 * k - 1) * (2 * k - 1)) / k : T(1) / (k * k));
  return far ? sum * T(0.3989422804014327) / sqrt(x) : sum * exp(-x);
}

// log Gamma(start + count) - log Gamma(start), by Stirling's series where those two would cancel.
template <class T>
__device__ T log_rising(T start, T count) {
  const T stop = start + count;
  if (!(start > 10000)) return lgamma(stop) - lgamma(start);
  return (start - T(0.5)) * log1p(count / start) + count * (log(stop) - 1) + (1 / stop - 1 / start) / 12;
}

// The size is compared as an integer, since a float might round it up.
template <class T>
__device__ __forceinline__ bool is_index(T index, long long size) {
  return index >= 0 && index < T(0x1p62) && index == floor(index) && (long long)index < size;
}

// Loops over a small matrix are unrolled, so that it stays in registers. Those over a large one are not, so that it
// compiles quickly.
template <int N>
constexpr int UNROLLED = N <= 6 ? 2 * N : 1;

// Replaces a positive semidefinite matrix, whose lower half is read, by its lower factor. A pivot that is zero but
// for rounding gives a column of zeros, and any other matrix gives NaN. A pivot's rounding comes from all the
// variances that were subtracted from its own, and `sizes` adds those up (Higham 1990).
template <int N, class T>
__device__ __forceinline__ void cholesky(T (&matrix)[N * N]) {
  const T eps = sizeof(T) == 4 ? T(0x1p-23) : T(0x1p-52);
  const T least = sizeof(T) == 4 ? T(6.4155305e-6) : T(0x1p-39);  // eps^(3/4)
  const T given = sizeof(T) == 4 ? T(0x1p-8) : T(0x1p-16);          // how far off the entries themselves may be
  T variances[N], sizes[N], largest = 0;
#pragma unroll UNROLLED<N>
  for (int j = 0; j < N; ++j) largest = fmax(largest, sizes[j] = variances[j] = matrix[j * N + j]);
  const auto slack = [&](int j) { return given * fmin(sizes[j], largest) + 16 * eps * sizes[j]; };
#pragma unroll UNROLLED<N>
  for (int j = 0; j < N; ++j) {
    const T pivot = matrix[j * N + j];
    const bool positive = pivot > fmax(least * variances[j], 4 * eps * sizes[j]);
    bool semidefinite = pivot >= -slack(j);
    if (!positive) {
#pragma unroll UNROLLED<N>
      for (int i = j + 1; i < N; ++i)
        semidefinite &= matrix[i * N + j] * matrix[i * N + j] <= slack(j) * (variances[i] + slack(i));
    }
    const T root = positive ? sqrt(pivot) : semidefinite ? 0 * pivot : T(not_a_number());
    const T growth = positive ? sizes[j] / pivot : 0;
    matrix[j * N + j] = root;
#pragma unroll UNROLLED<N>
    for (int i = j + 1; i < N; ++i) {
      const T entry = matrix[i * N + j] = root == 0 ? T(0) : matrix[i * N + j] / root;
      matrix[j * N + i] = 0;
      sizes[i] += entry * entry * growth;
#pragma unroll UNROLLED<N>
      for (int k = j + 1; k <= i; ++k) matrix[i * N + k] -= entry * matrix[k * N + j];
    }
  }
}

// Replaces a matrix by its inverse: Gauss-Jordan elimination with partial pivoting. A zero pivot gives NaN.
template <int N, class T>
__device__ __forceinline__ void invert(T (&matrix)[N * N]) {
  T both[N][2 * N];
#pragma unroll UNROLLED<N>
  for (int i = 0; i < N; ++i)
#pragma unroll UNROLLED<N>
    for (int k = 0; k < N; ++k) both[i][k] = matrix[i * N + k], both[i][N + k] = i == k;
#pragma unroll UNROLLED<N>
  for (int j = 0; j < N; ++j) {
#pragma unroll UNROLLED<N>
    for (int i = j + 1; i < N; ++i) {
      const bool larger = fabs(both[i][j]) > fabs(both[j][j]);
#pragma unroll UNROLLED<N>
      for (int k = j; k < 2 * N; ++k) {
        const T upper = both[j][k], lower = both[i][k];
        both[j][k] = larger ? lower : upper, both[i][k] = larger ? upper : lower;
      }
    }
    const T pivot = both[j][j] == 0 ? T(not_a_number()) : both[j][j];
#pragma unroll UNROLLED<N>
    for (int k = j + 1; k < 2 * N; ++k) {
      both[j][k] /= pivot;
#pragma unroll UNROLLED<N>
      for (int i = 0; i < N; ++i)
        if (i != j) both[i][k] -= both[i][j] * both[j][k];
    }
  }
#pragma unroll UNROLLED<N>
  for (int i = 0; i < N; ++i)
#pragma unroll UNROLLED<N>
    for (int k = 0; k < N; ++k) matrix[i * N + k] = both[i][N + k];
}

}  // namespace operations
