// Weighted quantiles by radix selection (Alabi, Blanchard, Gordon and Steinbach 2012), with no sort.
// Each pass sums integer weights by the next byte of the values, and keeps the byte in which the quantile falls.
// Integer sums give the same answer whether one block or many make them. Every block has THREADS threads.
#include "ops/warp_ticks.cuh"

constexpr int THREADS = 256, DIGITS = 256;
constexpr int GROUP = THREADS / 32;      // quantiles sought together, a warp each
constexpr int SPOILED = GROUP * DIGITS;  // the bin that counts NaN log-weights
constexpr double TOTAL_TICKS = 0x1p56;   // of a row's weights

struct Problem {
  const void* values;           // (rows, particles, dimensions)
  const void* log_weights;      // (rows, particles), normalised
  const double* probabilities;  // (quantiles,)
  void* result;                 // (rows, quantiles, dimensions)
  i64 particles, dimensions, quantiles;
};

// One group of quantiles of one dimension of one row.
struct Job {
  i64 row, dimension, first_quantile;
  int quantiles;

  __device__ Job(const Problem& problem, u32 number) {
    const u32 groups = (u32)((problem.quantiles + GROUP - 1) / GROUP), dimensions = (u32)problem.dimensions;
    row = number / groups / dimensions;
    dimension = number / groups % dimensions;
    first_quantile = (i64)(number % groups) * GROUP;
    quantiles = problem.quantiles - first_quantile < GROUP ? (int)(problem.quantiles - first_quantile) : GROUP;
  }
};

// How far a job has come. It starts as zeros.
struct Search {
  u64 prefix[GROUP];  // the bytes of the quantile's key found so far
  u64 needed[GROUP];  // ticks still to be reached among the keys with that prefix; 0 if there is no quantile
};

// Shared memory adds 32 bits natively, but 64 only in a loop of compare-and-swap.
struct alignas(8) Bin {
  u32 low, high;

  __device__ u64 ticks() const { return (u64)high << 32 | low; }

  __device__ void add(u64 ticks) {
    const u32 part = (u32)ticks, carry = atomicAdd(&low, part) + part < part;
    atomicAdd(&high, (u32)(ticks >> 32) + carry);
  }
};

// Keys are integers that order as the values do, with NaN last.
__device__ __forceinline__ u32 key_of(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ __forceinline__ u64 key_of(double value) {
  const u64 bits = __double_as_longlong(value);
  return value != value ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}

template <class T>
using Key = decltype(key_of(T()));

// Sums the ticks of particles `first` to `end` into the block's `bins`, by byte `pass` of their keys. Quantiles with
// the same prefix share the bins of the first of them. Every thread calls it. Two barriers, the second at the end.
template <class T>
__device__ void tally(const Problem& problem, const Job& job, const Search& search, int pass, i64 first, i64 end,
                      Bin* bins) {
  for (int bin = threadIdx.x; bin < job.quantiles * DIGITS; bin += THREADS) bins[bin] = {0, 0};
  if (threadIdx.x == 0) bins[SPOILED] = {0, 0};
  __syncthreads();

  const T* values = (const T*)problem.values + job.row * problem.particles * problem.dimensions + job.dimension;
  const T* log_weights = (const T*)problem.log_weights + job.row * problem.particles;
  const int shift = 8 * ((int)sizeof(T) - 1 - pass);
  const Key<T> found = ~Key<T>(0) << shift << 8;
  Key<T> prefix[GROUP];
#pragma unroll
  for (int q = 0; q < GROUP; ++q) prefix[q] = (Key<T>)search.prefix[q < job.quantiles ? q : 0];

  // Values crowd into few bins, where atomics queue up: a run in one bin is added at once.
  int open_bin = 0;
  u64 open_ticks = 0;
  for (i64 index = first + threadIdx.x; index < end; index += THREADS) {
    const Key<T> key = key_of(values[index * problem.dimensions]);
    const T log_weight = log_weights[index];
    int owner = -1;
#pragma unroll
    for (int q = GROUP - 1; q >= 0; --q)
      if ((key & found) == prefix[q]) owner = q;
    if (owner < 0 || (isinf(log_weight) && log_weight < 0)) continue;
    const bool sound = isfinite(log_weight);
    const u64 ticks = sound ? (u64)(exp(log_weight) * T(TOTAL_TICKS)) : 0;
    const int bin = sound ? owner * DIGITS + (int)(key >> shift & (DIGITS - 1)) : SPOILED;
    if (bin != open_bin) {
      if (open_ticks) bins[open_bin].add(open_ticks);
      open_bin = bin;
      open_ticks = 0;
    }
    open_ticks += ticks ? ticks : 1;
  }
  if (open_ticks) bins[open_bin].add(open_ticks);
  __syncthreads();
}

// Ticks up to and including the quantile. The allowance keeps 0.1 of ten equal weights at the first.
__device__ u64 ticks_needed(double probability, u64 total) {
  if (probability >= 1 || total == 0) return total;
  return (u64)fmax(ceil(probability * (1 - 0x1p-48) * (double)total), 1.0);
}

// Extends each prefix by the byte in which its quantile falls, and after the last pass writes the result.
// Every thread calls it. Two barriers: the bins are free after the first, and the second is at the end.
template <class T>
__device__ void narrow(const Problem& problem, const Job& job, Search& search, int pass, const Bin* bins) {
  constexpr int PER_LANE = DIGITS / 32;
  const int q = threadIdx.x / 32, lane = threadIdx.x % 32;
  u64 prefix = 0, needed = 0;
  bool writes = false;
  if (q < job.quantiles) {
    prefix = search.prefix[q];
    int owner = 0;
    while (search.prefix[owner] != prefix) ++owner;
    const Bin* own = bins + owner * DIGITS + lane * PER_LANE;
    u64 sum = 0;
#pragma unroll
    for (int k = 0; k < PER_LANE; ++k) sum += own[k].ticks();
    const u64 through = ticks_through_lane(sum), total = ticks_of_last_lane(through), before = through - sum;
    if (pass > 0) needed = search.needed[q];
    else if (!bins[SPOILED].ticks()) needed = ticks_needed(problem.probabilities[job.first_quantile + q], total);

    writes = needed ? before < needed && needed <= through : lane == 0;
    if (writes && needed) {
      int k = 0;
      for (needed -= before; k < PER_LANE - 1 && needed > own[k].ticks(); ++k) needed -= own[k].ticks();
      prefix |= (u64)(lane * PER_LANE + k) << 8 * ((int)sizeof(T) - 1 - pass);
    }
  }
  __syncthreads();
  if (writes) {
    search.prefix[q] = prefix;
    search.needed[q] = needed;
    if (pass == (int)sizeof(T) - 1) {
      const Key<T> key = needed ? (Key<T>)prefix : ~Key<T>(0), sign = ~(~Key<T>(0) >> 1);
      const i64 index = (job.row * problem.quantiles + job.first_quantile + q) * problem.dimensions + job.dimension;
      ((Key<T>*)problem.result)[index] = key & sign ? key ^ sign : ~key;
    }
  }
  __syncthreads();
}

// A block a job, through all passes.
template <class T>
__device__ void select_alone(const Problem& problem) {
  __shared__ Search search;
  __shared__ Bin bins[SPOILED + 1];
  const Job job(problem, blockIdx.x);
  if (threadIdx.x < GROUP) search.prefix[threadIdx.x] = 0;
#pragma unroll 1
  for (int pass = 0; pass < (int)sizeof(T); ++pass) {
    tally<T>(problem, job, search, pass, 0, problem.particles, bins);
    narrow<T>(problem, job, search, pass, bins);
  }
}

// What the blocks of one job share. It starts as zeros.
struct Board {
  Search search;
  Bin bins[SPOILED + 1];
};

// One pass of job `blockIdx.x` over slice `blockIdx.y` of the particles.
template <class T>
__device__ void tally_slice(const Problem& problem, int pass, Board& board) {
  __shared__ Bin bins[SPOILED + 1];
  const Job job(problem, blockIdx.x);
  const i64 length = ((problem.particles - 1) / gridDim.y / THREADS + 1) * THREADS, first = blockIdx.y * length;
  const i64 end = first + length < problem.particles ? first + length : problem.particles;
  tally<T>(problem, job, board.search, pass, first, end, bins);
  for (int bin = threadIdx.x; bin <= SPOILED; bin += THREADS)
    if ((bin < job.quantiles * DIGITS || bin == SPOILED) && bins[bin].ticks())
      atomicAdd((u64*)&board.bins[bin], bins[bin].ticks());
}

// Follows `tally_slice`, a block a job, and clears the bins for the next pass.
template <class T>
__device__ void narrow_board(const Problem& problem, int pass, Board& board) {
  narrow<T>(problem, Job(problem, blockIdx.x), board.search, pass, board.bins);
  for (int bin = threadIdx.x; bin <= SPOILED; bin += THREADS) board.bins[bin] = {0, 0};
}

// Plain names, so that one compilation serves all three kernels in both dtypes.
#define KERNELS(T, DTYPE)                                                                        \
  extern "C" __global__ void select_alone_##DTYPE(Problem problem) { select_alone<T>(problem); } \
  extern "C" __global__ void tally_slice_##DTYPE(Problem problem, int pass, Board* boards) {     \
    tally_slice<T>(problem, pass, boards[blockIdx.x]);                                           \
  }                                                                                              \
  extern "C" __global__ void narrow_board_##DTYPE(Problem problem, int pass, Board* boards) {    \
    narrow_board<T>(problem, pass, boards[blockIdx.x]);                                          \
  }

KERNELS(float, float32)
KERNELS(double, float64)
