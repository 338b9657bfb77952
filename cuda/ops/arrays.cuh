// Wide loads, and arithmetic that keeps the float32 denormals which CuPy's -ftz=true would flush to zero.
#pragma once
#include "math/types.cuh"

template <int COUNT, class T>
__device__ __forceinline__ Packed<T, COUNT> load_pack(const T* first) {
  return *reinterpret_cast<const Packed<T, COUNT>*>(first);
}

// `value` as the type Real, which is at least as wide as its own.
template <class Real, class T>
__device__ __forceinline__ Real widen(T value) {
  if constexpr (sizeof(Real) > sizeof(T)) {
    double wide;
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(value));
    return wide;
  } else {
    return value;
  }
}

// `value` rounded to the type Real.
template <class Real>
__device__ __forceinline__ Real narrow(double value) {
  if constexpr (sizeof(Real) < sizeof(double)) {
    float rounded;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(value));
    return rounded;
  } else {
    return value;
  }
}

// max(value, 0) * factor
__device__ __forceinline__ double clipped_product(double value, double factor) { return max(value, 0.0) * factor; }

__device__ __forceinline__ float clipped_product(float value, float factor) {
  asm("max.f32 %0, %0, 0f00000000;" : "+f"(value));
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(value) : "f"(factor));
  return value;
}

// sum + a * b, or with SUBTRACT sum - a * b, rounded once.
template <bool SUBTRACT = false>
__device__ __forceinline__ double fused(double a, double b, double sum) {
  return fma(SUBTRACT ? -a : a, b, sum);
}

template <bool SUBTRACT = false>
__device__ __forceinline__ float fused(float a, float b, float sum) {
  if constexpr (SUBTRACT) asm("neg.f32 %0, %0;" : "+f"(a));
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(sum) : "f"(a), "f"(b));
  return sum;
}

// Whether a > b, or either is NaN.
template <class T>
__device__ __forceinline__ bool not_at_most(T a, T b) { return !(a <= b); }

__device__ __forceinline__ bool not_at_most(float a, float b) {
  int result;
  asm("{ .reg .pred p; setp.gtu.f32 p, %1, %2; selp.s32 %0, 1, 0, p; }" : "=r"(result) : "f"(a), "f"(b));
  return result;
}
