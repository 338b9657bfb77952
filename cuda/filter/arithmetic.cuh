// The functions that weights go through. The model's own code never uses these.
#pragma once
#include "math/doubles.cuh"

constexpr double LN_2 = 0.6931471805599453, LOG2_E = 1.4426950408889634;

// The float versions are the hardware's: 2^x and a quotient within 2 ulps, and log2 within 2 ulps plus 2^-22.
__device__ __forceinline__ float weight_of(float log_weight) { return exp2f(log_weight); }
__device__ __forceinline__ double weight_of(double log_weight) { return plain_exp2(log_weight); }
__device__ __forceinline__ float log_two(float x) { return __log2f(x); }
__device__ __forceinline__ double log_two(double x) { return plain_log(x) * LOG2_E; }
__device__ __forceinline__ float quotient(float a, float b) { return __fdividef(a, b); }
__device__ __forceinline__ double quotient(double a, double b) { return plain_quotient(a, b); }
