// out[b, f, bin] = the sum over c of x[b, c, bin] * h[f, c, bin]: a small matrix product in every bin.
//
// A thread keeps a tile of ROWS x COLUMNS outputs of one bin in registers. A block is (bins, tiles of filters, tiles of
// the batch), so its threads share their operands through L1, and neighbouring blocks share theirs through L2.
#include <cupy/complex.cuh>

#include "ops/arrays.cuh"

constexpr int MOST_THREADS = 256;

// In elements. The trailing axes come fastest first.
template <int AXES>
struct Strides {
  i64 row, channel, trailing[AXES];
};

template <int AXES>
struct Layout {
  i64 batch, filters, channels;  // the last two in one group
  i64 bins, extents[AXES];
  i64 filter_blocks, batch_blocks, bin_blocks;
  Strides<AXES> x, h, out;
};

template <bool CONJUGATE, class T>
__device__ __forceinline__ void multiply_add(T& sum, T x, T h) {
  sum = fused(x, h, sum);
}

template <bool CONJUGATE, class T>
__device__ __forceinline__ void multiply_add(thrust::complex<T>& sum, thrust::complex<T> x, thrust::complex<T> h) {
  sum = thrust::complex<T>(fused<!CONJUGATE>(x.imag(), h.imag(), fused(x.real(), h.real(), sum.real())),
                           fused(x.imag(), h.real(), fused<CONJUGATE>(x.real(), h.imag(), sum.imag())));
}

// Takes the fastest digit, which counts to `base`, off `number`.
template <class Integer>
__device__ __forceinline__ Integer take_digit(Integer& number, Integer base) {
  const Integer digit = number % base;
  number /= base;
  return digit;
}

// COUNT rows of x or of h in one bin, read a channel at a time.
template <class T, int COUNT>
struct Operands {
  const T* channel;
  const int (&rows)[COUNT];
  i64 stride;

  __device__ __forceinline__ void load_next(T (&values)[COUNT]) {
#pragma unroll
    for (int k = 0; k < COUNT; ++k) values[k] = channel[rows[k]];
    channel += stride;
  }
};

// Adds the products of the next CHANNELS channels, all loaded before the first is used.
template <bool CONJUGATE, int CHANNELS, class T, int ROWS, int COLUMNS>
__device__ __forceinline__ void add_channels(T (&sums)[ROWS][COLUMNS], Operands<T, ROWS>& signal,
                                             Operands<T, COLUMNS>& filter) {
  T x[CHANNELS][ROWS], h[CHANNELS][COLUMNS];
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c) signal.load_next(x[c]), filter.load_next(h[c]);
#pragma unroll
  for (int c = 0; c < CHANNELS; ++c)
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) multiply_add<CONJUGATE>(sums[i][j], x[c][i], h[c][j]);
}

// Offsets within a tile must fit 32 bits.
template <class T, bool CONJUGATE, int ROWS, int COLUMNS, int IN_FLIGHT, int AXES>
__global__ void __launch_bounds__(MOST_THREADS)
    complex_mac(const T* __restrict__ x, const T* __restrict__ h, T* __restrict__ out, Layout<AXES> layout) {
  u32 block = blockIdx.x;
  const i64 first_filter = ((i64)take_digit<u32>(block, layout.filter_blocks) * blockDim.y + threadIdx.y) * COLUMNS;
  const i64 first_row = ((i64)take_digit<u32>(block, layout.batch_blocks) * blockDim.z + threadIdx.z) * ROWS;
  i64 bin = (i64)take_digit<u32>(block, layout.bin_blocks) * blockDim.x + threadIdx.x;
  const i64 group = block;
  if (bin >= layout.bins || first_filter >= layout.filters || first_row >= layout.batch) return;

#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const i64 position = axis + 1 < AXES ? take_digit(bin, layout.extents[axis]) : bin;
    x += position * layout.x.trailing[axis];
    h += position * layout.h.trailing[axis];
    out += position * layout.out.trailing[axis];
  }
  x += first_row * layout.x.row + group * layout.channels * layout.x.channel;
  h += (group * layout.filters + first_filter) * layout.h.row;
  out += first_row * layout.out.row + (group * layout.filters + first_filter) * layout.out.channel;

  // A tile that hangs over an edge reads its last row again, and drops those sums.
  const int rows = min((i64)ROWS, layout.batch - first_row), columns = min((i64)COLUMNS, layout.filters - first_filter);
  int x_rows[ROWS], h_rows[COLUMNS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) x_rows[i] = min(i, rows - 1) * (int)layout.x.row;
#pragma unroll
  for (int j = 0; j < COLUMNS; ++j) h_rows[j] = min(j, columns - 1) * (int)layout.h.row;

  T sums[ROWS][COLUMNS] = {};
  Operands<T, ROWS> signal = {x, x_rows, layout.x.channel};
  Operands<T, COLUMNS> filter = {h, h_rows, layout.h.channel};
  i64 left = layout.channels;
#pragma unroll 1
  for (; left >= IN_FLIGHT; left -= IN_FLIGHT) add_channels<CONJUGATE, IN_FLIGHT>(sums, signal, filter);
#pragma unroll 1
  for (; left > 0; --left) add_channels<CONJUGATE, 1>(sums, signal, filter);

#pragma unroll
  for (int i = 0; i < ROWS; ++i, out += layout.out.row)
#pragma unroll
    for (int j = 0; j < COLUMNS; ++j)
      if (i < rows && j < columns) out[j * (int)layout.out.channel] = sums[i][j];
}
