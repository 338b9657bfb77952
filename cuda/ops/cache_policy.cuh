// Loads that tell the L2 cache what to give up first. Before Ampere they are plain loads. They change no result.
#pragma once

struct CachePolicy {
  unsigned long long bits = 0;

  // For data that is read once.
  static __device__ __forceinline__ CachePolicy passing() {
    CachePolicy policy;
#if __CUDA_ARCH__ >= 800
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.bits));
#endif
    return policy;
  }

  // For data that is read at random: `fraction` of it, above 0 and at most 1, is cached as usual, and the rest passes.
  static __device__ __forceinline__ CachePolicy keeping(float fraction) {
    CachePolicy policy;
#if __CUDA_ARCH__ >= 800
    asm("createpolicy.fractional.L2::evict_normal.L2::evict_first.b64 %0, %1;" : "=l"(policy.bits) : "f"(fraction));
#endif
    return policy;
  }

  // Of 4 or 8 bytes that the kernel does not write.
  template <class T>
  __device__ __forceinline__ T load(const T* address) const {
#if __CUDA_ARCH__ >= 800
    T value;
    if constexpr (sizeof(T) == 4) {
      unsigned word;
      asm volatile("ld.global.nc.L2::cache_hint.b32 %0, [%1], %2;" : "=r"(word) : "l"(address), "l"(bits));
      memcpy(&value, &word, sizeof(T));
    } else {
      unsigned long long word;
      asm volatile("ld.global.nc.L2::cache_hint.b64 %0, [%1], %2;" : "=l"(word) : "l"(address), "l"(bits));
      memcpy(&value, &word, sizeof(T));
    }
    return value;
#else
    return __ldg(address);
#endif
  }
};
