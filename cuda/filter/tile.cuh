// A tile: the particles that a block holds in its registers, ITEMS to a thread.
#pragma once
#include "filter/arithmetic.cuh"
#include "filter/arguments.cuh"
#include "warp.cuh"

enum class Scheme { SYSTEMATIC, STRATIFIED, MULTINOMIAL, RESIDUAL };

// THREADS (a power of two; the resident kernel may be launched with fewer), ITEMS, BLOCKS (that should fit one
// multiprocessor), SHARED_BYTES, SCHEME, MOMENTS, HISTORY, DROP_NAN, ADVANCE, NESTED, PARTS_EACH and STAGED.
#include "options.cuh"

using model::STATES;
constexpr int WARPS = THREADS / 32, TILE = THREADS * ITEMS;
constexpr bool SINGLE = sizeof(real) == 4;

__device__ __forceinline__ real infinity() { return __int_as_float(0x7f800000); }

// Log-weights are to base 2, and are 0 after resampling. Places past the filter's end have weight zero.
struct Tile {
  real x[ITEMS][STATES];
  real log_weights[ITEMS];
};

// Where in the tile the caller's item is. Neighbouring lanes hold neighbouring particles.
__device__ __forceinline__ int place(int item) { return (warp_index() * ITEMS + item) * 32 + lane_index(); }

// For an item that is known only at run time: indexing would move the array out of the registers.
template <class T>
__device__ __forceinline__ T get_item(const T (&values)[ITEMS], int item) {
  T value = values[0];
#pragma unroll
  for (int i = 1; i < ITEMS; ++i) value = i == item ? values[i] : value;
  return value;
}

template <class T>
__device__ __forceinline__ void set_item(T (&values)[ITEMS], int item, T value) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) values[i] = i == item ? value : values[i];
}

// COUNT values that move in as few instructions as they can.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Packed {
  T values[COUNT];
};

constexpr int PIECE_VALUES = SINGLE && STATES % 4 == 0 ? 4 : STATES % 2 == 0 ? 2 : 1, PIECES = STATES / PIECE_VALUES;
typedef Packed<real, PIECE_VALUES> Piece;

__device__ __forceinline__ void load_state(real (&x)[STATES], const Piece* from, int stride = 1) {
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    const Piece piece = from[p * stride];
#pragma unroll
    for (int k = 0; k < PIECE_VALUES; ++k) x[p * PIECE_VALUES + k] = piece.values[k];
  }
}

__device__ __forceinline__ void store_state(const real (&x)[STATES], Piece* to, int stride = 1) {
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    Piece piece;
#pragma unroll
    for (int k = 0; k < PIECE_VALUES; ++k) piece.values[k] = x[p * PIECE_VALUES + k];
    to[p * stride] = piece;
  }
}

// Which tile of which filter a block is working on.
struct Spot {
  int filter, first, particles;  // `first` is the index of the tile's first particle, among `particles`

  __device__ __forceinline__ int index(int item) const { return first + place(0) + 32 * item; }
  __device__ __forceinline__ bool holds(int item) const { return 32 * item < particles - index(0); }
  __device__ __forceinline__ int nearest(int item) const { return min(index(item), particles - 1); }
  __device__ __forceinline__ i64 row() const { return (i64)filter * particles; }
};

__device__ __forceinline__ void load_states(Tile& tile, const real* cloud, const int (&indices)[ITEMS]) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) load_state(tile.x[i], (const Piece*)cloud + (u64)(u32)indices[i] * PIECES);
}

__device__ __forceinline__ void store_states(const Tile& tile, Spot spot, real* cloud) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (spot.holds(i)) store_state(tile.x[i], (Piece*)cloud + (i64)spot.index(0) * PIECES + i * 32 * PIECES);
}

// Shared memory for `store_staged`. An odd stride keeps the lanes in different banks.
struct Staging {
  Piece of[STAGED ? WARPS : 1][STAGED ? 32 * (PIECES | 1) : 1];
};

// As `store_states`, but a warp writes whole lines even if a state is several pieces. All lanes call it.
__device__ __forceinline__ void store_staged(const Tile& tile, Spot spot, real* cloud, Staging& staging) {
  if (!STAGED) return store_states(tile, spot, cloud);
  Piece* own = staging.of[warp_index()];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const int first = spot.index(i) - lane_index(), pieces = min(spot.particles - first, 32) * PIECES;
    Piece* to = (Piece*)cloud + (i64)first * PIECES + lane_index();
    store_state(tile.x[i], own + lane_index() * (PIECES | 1));
    __syncwarp();
#pragma unroll
    for (int p = 0; p < PIECES; ++p) {
      const int piece = 32 * p + lane_index();
      if (piece < pieces) to[32 * p] = own[PIECES % 2 ? piece : piece + piece / PIECES];
    }
    __syncwarp();
  }
}

__device__ __forceinline__ void load_log_weights(Tile& tile, Spot spot, const real* from) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) tile.log_weights[i] = spot.holds(i) ? (from + spot.index(0))[32 * i] : -infinity();
}

// to[index] = value(item), for each particle that the caller holds.
template <class T, class Value>
__device__ __forceinline__ void store_each(Spot spot, T* to, Value value) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i)
    if (spot.holds(i)) (to + spot.index(0))[32 * i] = value(i);
}

__device__ __forceinline__ void equalise(Tile& tile, Spot spot) {
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) tile.log_weights[i] = spot.holds(i) ? real(0) : -infinity();
}

// The tile as it stands in the filters' arrays, or blank if there are none yet.
__device__ __forceinline__ void load_tile(Tile& tile, Spot spot, const real* particles, const real* log_weights) {
  if (!particles) {
    tile = Tile{};
    return equalise(tile, spot);
  }
  int indices[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) indices[i] = spot.nearest(i);
  load_states(tile, particles + spot.row() * STATES, indices);
  load_log_weights(tile, spot, log_weights + spot.row());
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) tile.log_weights[i] *= real(ADVANCE ? LOG2_E : 1);  // the caller's are natural
}
