// Takes a tile through one step of the model. No thread needs another here.
#pragma once
#include "filter/step_values.cuh"

// A thread's draws of one kind for one stage. They are made as the items need them, and no word is wasted.
template <Draw KIND, int EACH>
struct Draws {
  static constexpr int PER_CALL = sizeof(Words) / sizeof(real);
  real values[ITEMS * EACH + PER_CALL];

  // To be called for each item in turn.
  __device__ __forceinline__ real* of(int item, JobStream& stream) {
#pragma unroll
    for (int first = 0; first < ITEMS * EACH; first += PER_CALL)
      if (first >= item * EACH && first < (item + 1) * EACH) fill<KIND, PER_CALL>(stream, values + first);
    return values + item * EACH;
  }
};

struct Mover {
  const Job& job;
  const Constants& constants;
  Spot spot;
  JobStream fixed;
  Stream own[ITEMS];

  __device__ __forceinline__ Mover(const Job& job, const Constants& constants, Spot spot, int step)
      : job(job), constants(constants), spot(spot), fixed(stream_of(job, FIXED_DRAWS, spot.index(0), step, spot.filter)) {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) own[i] = {stream_of(job, SAMPLER_DRAWS, spot.index(i), step, spot.filter).counter, job.keys.of[0]};
  }

  // `noise`, if not null, is shaped like the particles and stands in for the normals.
  template <class Stage>
  __device__ __forceinline__ void run(Tile& tile, const typename Stage::Row& row, const real* noise = nullptr) {
    Draws<Draw::NORMAL, Stage::NORMALS> normals;
    Draws<Draw::UNIFORM, Stage::UNIFORMS> uniforms;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      real* normal = normals.of(i, fixed);
      if (Stage::NORMALS == STATES && noise) {
#pragma unroll
        for (int d = 0; d < Stage::NORMALS; ++d) normal[d] = noise[(spot.row() + spot.nearest(i)) * STATES + d];
      }
      const real added = Stage::apply(tile.x[i], constants.narrow, constants_of(job, spot.filter), job.sizes.tables, row,
                                      normal, uniforms.of(i, fixed), own[i]);
      if (Stage::WEIGHS) tile.log_weights[i] = fma(added, real(LOG2_E), tile.log_weights[i]);
    }
  }
};

// A sum of magnitudes is NaN only if one of them is. Log-weights that overflow together are sound one by one.
__device__ __forceinline__ bool all_sound(const Tile& tile, int first = 0, int end = ITEMS) {
  real magnitude = 0, log_weight = tile.log_weights[first];
#pragma unroll
  for (int i = first; i < end; ++i) {
    if (i > first) log_weight += tile.log_weights[i];
#pragma unroll
    for (int d = 0; d < STATES; ++d) magnitude += fabs(tile.x[i][d]);
  }
  return (log_weight < infinity()) & (magnitude == magnitude);
}

// Gives weight zero to particles that have met a NaN, and reports them. `lived` has a bit for each item.
__device__ __forceinline__ void drop_unsound(const Job& job, Tile& tile, Spot spot, int k, u32 lived) {
  int lost = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    if (all_sound(tile, i, i + 1)) continue;
    tile.log_weights[i] = -infinity();
    lost += DROP_NAN ? lived >> i & 1 : spot.holds(i);
  }
  if (!lost) return;
  if (!DROP_NAN) atomicMin(job.clouds.nan_at + spot.filter, (u64)(job.clouds.first_step + k));
  else if (!ADVANCE) atomicAdd(job.results.dropped + cell_of(job, spot.filter, k), lost);
}

__device__ __forceinline__ void move(const Job& job, const Constants& constants, Tile& tile, Spot spot, int k, Step step) {
  const Rows rows(job, spot.filter);
  u32 lived = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) lived |= (tile.log_weights[i] != -infinity()) << i;

  Mover mover(job, constants, spot, k);
  if (!ADVANCE && k == 0 && job.clouds.initialise) mover.run<Initial>(tile, rows.initial());
  mover.run<Renew>(tile, rows.renew(k));
#pragma unroll 1
  for (int substep = step.first_substep; substep < step.end_substep; ++substep)
    mover.run<Transition>(tile, rows.transition(job, substep), ADVANCE ? job.given.noise : nullptr);
  mover.run<Observation>(tile, rows.observation(k));

  if (!all_sound(tile)) drop_unsound(job, tile, spot, k, lived);
}
