// The sum of outer(source[i], target[partner[i]]) over the accepted pairs, in one pass and one launch.
//
// Sums are in float64, in an order that depends on the number of pairs alone. Each block leaves its total in memory,
// and the last to finish adds those up. The host waits only for the status of the indices, which comes before the end.
#include "ops/arrays.cuh"
#include "ops/cache_policy.cuh"
#include "ops/pair_moments.cuh"

// Strides count elements.
struct Layout {
  i64 sources, targets, cached_targets;  // the last, at least 1, is how many the L2 cache can keep
  i64 source_row, source_column, target_row, target_column, partner_stride, distance_stride;
};

struct Workspace {
  u32 *arrived, *checked;  // counts of blocks, zero before and after a launch
  double* of_block;        // room for the Moments of every block
  volatile i64* status;   // on the host
};

constexpr int IN_RANGE = 1, OUT_OF_RANGE = 2;

// Gives the status once all blocks, which are fewer than 2^16, have been here. Every thread calls it. One barrier.
__device__ __forceinline__ void report(bool out_of_range, Workspace workspace) {
  const u32 vote = __syncthreads_or(out_of_range) ? 0x10001 : 1;
  if (threadIdx.x > 0) return;
  const u32 votes = atomicAdd(workspace.checked, vote) + vote;
  if ((votes & 0xffff) < gridDim.x) return;
  *workspace.checked = 0;
  *workspace.status = votes >> 16 ? OUT_OF_RANGE : IN_RANGE;
}

// The partners of the last rounds are checked ahead, so the host prepares its next launch while those rounds run.
constexpr int ROUNDS_AHEAD = 12;

// The kernel's arrays. `distances` may be null.
template <class T, class Index, class Distance, int D>
struct Pairs {
  static constexpr int IN_FLIGHT = D <= 4 ? 2 : 1;
  const T *source, *target;
  const Index* partners;
  const Distance* distances;
  double gate;
  const Layout& layout;
  CachePolicy in_order = CachePolicy::passing();
  CachePolicy at_random = CachePolicy::keeping(min((float)layout.cached_targets / layout.targets, 1.0f));

  __device__ __forceinline__ bool out_of_range(Index partner) const {
    return (partner < -1) | (partner >= layout.targets);
  }

  // Whether a partner of the rounds ahead, first, first + apart, ..., is out of range.
  __device__ __forceinline__ bool any_out_of_range(i64 first, i64 apart) const {
    bool found = false;
#pragma unroll
    for (int p = 0; p < ROUNDS_AHEAD * IN_FLIGHT; ++p, first += apart)
      found |= out_of_range(first < layout.sources ? __ldg(partners + first * layout.partner_stride) : -1);
    return found;
  }

  // One round: adds the accepted ones of IN_FLIGHT pairs, and tells whether it skipped a partner that is out of range.
  template <class Sums>
  __device__ __forceinline__ bool add_to(Sums& sums, i64 first, i64 apart) const {
    Index partner[IN_FLIGHT];
    Distance distance[IN_FLIGHT];
    bool accepted[IN_FLIGHT], skipped = false;
    T points[IN_FLIGHT][2 * D];
#pragma unroll
    for (int p = 0; p < IN_FLIGHT; ++p) {
      const i64 i = first + p * apart;
      partner[p] = i < layout.sources ? in_order.load(partners + i * layout.partner_stride) : -1;
      distance[p] = i < layout.sources && distances ? in_order.load(distances + i * layout.distance_stride) : 0;
    }
#pragma unroll
    for (int p = 0; p < IN_FLIGHT; ++p) {
      skipped |= out_of_range(partner[p]);
      accepted[p] = (partner[p] >= 0) & (partner[p] < layout.targets) & (widen<double>(distance[p]) < gate);
      const T *from = source + (first + p * apart) * layout.source_row, *to = target + partner[p] * layout.target_row;
#pragma unroll
      for (int k = 0; k < D; ++k) {
        points[p][k] = accepted[p] ? in_order.load(from + k * layout.source_column) : 0;
        points[p][D + k] = accepted[p] ? at_random.load(to + k * layout.target_column) : 0;
      }
    }
#pragma unroll
    for (int p = 0; p < IN_FLIGHT; ++p) {
      double pair[2 * D];
#pragma unroll
      for (int k = 0; k < 2 * D; ++k) pair[k] = widen<double>(points[p][k]);
      if (accepted[p]) sums.add_pair(pair, widen<double>(distance[p]));
    }
    return skipped;
  }
};

template <class T, class Index, class Distance, int D, bool CENTER>
__global__ void __launch_bounds__(THREADS)
    cross_covariance(const T* source, const T* target, const Index* partners, const Distance* distances,
                     double max_distance, Layout layout, T* out, Workspace workspace) {
  using Sums = Moments<D, CENTER>;
  const double gate = widen<double>(narrow<Distance>(max_distance));  // rounded as NumPy rounds it
  const Pairs<T, Index, Distance, D> pairs = {source, target, partners, distances, gate, layout};
  const i64 own = blockIdx.x * THREADS + threadIdx.x, apart = gridDim.x * THREADS, round = pairs.IN_FLIGHT * apart;

  Sums sums = {};
  bool out_of_range = false;
  i64 start = 0;
  for (; start + ROUNDS_AHEAD * round < layout.sources; start += round)
    out_of_range |= pairs.add_to(sums, start + own, apart);
  report(out_of_range | pairs.any_out_of_range(start + own, apart), workspace);
  for (i64 first = start + own; first < layout.sources; first += round) pairs.add_to(sums, first, apart);

  sums.sum_over_block(workspace.of_block + blockIdx.x * Sums::SIZE);
  if (last_to_arrive(workspace.arrived)) finish<Sums>(workspace.of_block, out);
}
