// What a launch of the filter is told. Every field takes eight bytes; cupf/gpu/filter_job.py lists them in this order.
#pragma once
#include "math/random.cuh"
#include "model.cuh"

// The same for every launch of an engine.
struct Sizes {
  alignas(8) int filters, particles, first_filter;
  u64 spacing;                            // 2^63 / particles, rounded up
  alignas(8) real resample_at;            // the effective sample size that calls for resampling
  alignas(8) real per_particle;           // 1 / particles
  alignas(8) real equal_log_weight;       // -log(particles)
  alignas(8) int tiles, segment_tiles, segments;  // how the tiled kernel cuts a filter
  alignas(8) int team_blocks;             // blocks that share a filter; results do not depend on it
  alignas(8) real counts_per_weight;      // the largest power of two at which a filter's weights fit 61 bits
  alignas(8) real weight_per_count;
  const double* tables;
};

// Where a stage finds one of the values that it reads at each step.
struct Feed {
  enum Kind : i64 { DOUBLES, FLOATS, GIVEN_Y } kind;
  i64 offset;                     // in bytes, from `Span::upload` or `Given::y`
  i64 filter_stride, row_stride;  // in values
};

// The steps of this launch.
struct Span {
  alignas(8) int steps;
  const char* upload;
  const Feed* feeds;              // those of the four stages, in turn
  const i64* substeps;            // step k takes the transition's rows from [k] up to [k + 1]
  const double* constants;
  i64 constants_stride;
  const double* log_likelihoods;  // before these steps
  i64 row_bytes;                  // of `Clouds::rows`, for each filter
};

// What changes from one launch to the next.
struct Clouds {
  i64 first_step;
  alignas(8) int initialise;
  const real *particles_in, *log_weights_in;  // null at the start
  real *particles[2], *log_weights[2];        // the tiled kernel writes step k to [k % 2]; the resident one, the last to [0]
  char* rows;                                 // scratch
  u64* nan_at;                                // for each filter; all ones if it met none
};

// The rest of the arguments of `advance`.
struct Given {
  const real *y, *noise, *uniforms;
};

// Time comes after the filter in all of these.
struct Results {
  double *log_likelihood, *running_log_likelihood;
  i64* steps_done;  // fewer than were asked for if no particle fitted; -1 if none did before this launch
  double* increments;
  real *mean, *spread, *ess;
  int* dropped;
  bool* resampled;
};

struct History {
  real *particles, *log_weights;
  int* ancestors;
};

// Scratch of the tiled kernel, for each team; ladder.cuh says what it holds.
struct Scratch {
  u32* arrivals;
  real* cdf;
  void *tile_masses, *segment_masses;
  real *tile_moments, *segment_moments;
  u64* tile_ends;
};

struct Job {
  RoundKeys keys;
  alignas(8) int first_of_piece;  // the filter of the resident kernel's first block
  Clouds clouds;
  Given given;
  History history;
  Sizes sizes;
  Span span;
  Results results;
  Scratch scratch;
};
