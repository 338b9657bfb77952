// The types and special values that all kernels share. Plain C++.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

template <class T = float>
__device__ __forceinline__ T infinity() { return __int_as_float(0x7f800000); }

template <class T = float>
__device__ __forceinline__ T not_a_number() { return __int_as_float(0x7fc00000); }

// COUNT neighbours that move in as few instructions as they can. Their address must be a multiple of their size, or
// of 16.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Packed {
  T values[COUNT];
};
