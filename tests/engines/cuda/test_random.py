"""cuda/math/random.cuh, built with g++ and on the GPU."""

import numpy as np
import pytest
from scipy import stats
from support.device.compilers import ARCHITECTURES, nvrtc
from support.device.elementwise import BUILDS, KERNEL, each_row

from cupf.device.sources import source

every_build = pytest.mark.parametrize("build", BUILDS)
TOP = 2**32 - 1
TASKS = ("philox", "stream", "uniforms", "normal_pair")
TASKS += ("uniform float32", "uniform float64", "normal float32", "normal float64")

# A row holds a task and six words, which the results replace.
PROBE = (
    source("math/random.cuh")
    + """
template <Draw KIND, class T>
__device__ void five(Stream stream, double* out) {
  T drawn[5];
  fill<KIND, 5>(stream, drawn);
  for (int k = 0; k < 5; ++k) out[k] = drawn[k];
  out[5] = stream.counter.x;
}

__device__ void element(i64, double* row) {
  const int task = (int)*row++;
  Words words = {(u32)row[0], (u32)row[1], (u32)row[2], (u32)row[3]};
  Stream stream = {words, (u64)row[5] << 32 | (u64)row[4]};
  if (task < 2) {
    if (task == 1) stream.next();
    words = task == 1 ? stream.next() : philox(words, stream.key);
    row[0] = words.x, row[1] = words.y, row[2] = words.z, row[3] = words.w;
  }
  if (task == 2) row[0] = uniform_float(words.x), row[1] = uniform_double(words.x, words.y);
  if (task == 3) {
    float first, second;
    normal_pair(words.x, words.y, first, second);
    row[0] = first, row[1] = second;
  }
  if (task == 4) five<Draw::UNIFORM, float>(stream, row);
  if (task == 5) five<Draw::UNIFORM, double>(stream, row);
  if (task == 6) five<Draw::NORMAL, float>(stream, row);
  if (task == 7) five<Draw::NORMAL, double>(stream, row);
}
"""
)

# Counter, key and result, from Random123's kat_vectors.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8",
    "ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd",
    "243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1",
]


def probe(build, task, *words):
    return each_row(build, PROBE, TASKS.index(task), *words, *[0] * (6 - len(words)))[1:]


@every_build
def test_philox_gives_the_known_answers(build):
    known = np.array([[int(word, 16) for word in line.split()] for line in KNOWN_ANSWERS]).T
    assert np.array_equal(probe(build, "philox", *known[:6])[:4], known[6:])


@every_build
def test_a_stream_counts_in_its_first_word(build):
    first = np.array([0, 41, TOP])
    second_call = probe(build, "stream", first, 1, 2, 3, 4, 5)
    assert np.array_equal(second_call, probe(build, "philox", (first + 1) % 2**32, 1, 2, 3, 4, 5))


@every_build
def test_uniforms_lie_strictly_inside_the_unit_interval(build):
    single, double = probe(build, "uniforms", [0, TOP], [0, TOP])[:2]
    assert single.tolist() == [2.0**-24, 1 - 2.0**-24]
    assert double.tolist() == [2.0**-53, 1 - 2.0**-53]


@every_build
@pytest.mark.parametrize(("kind", "exact"), [("uniform", stats.uniform), ("normal", stats.norm)])
def test_filled_draws_are_independent_and_follow_their_distribution(build, dtype, kind, exact):
    count = 50_000
    *drawn, calls = probe(build, f"{kind} {dtype}", 0, np.arange(count), 0, 0, 7)
    assert (calls == (2 if dtype == "float32" else 3)).all()
    assert stats.kstest(np.ravel(drawn), exact.cdf).pvalue > 1e-5
    centred = np.array(drawn) - exact.mean()
    assert (
        abs(np.mean(centred**2) - exact.var())
        < 5 * np.sqrt((exact.stats(moments="k") + 2) / centred.size) * exact.var()
    )
    assert np.abs(np.corrcoef([*centred, *centred**2]) - np.eye(10)).max() < 6 / np.sqrt(count)


@every_build
def test_float_normals_are_within_their_stated_error(build):
    generator = np.random.default_rng(1)
    near_an_end = np.append(0, np.geomspace(1, 2**31, 100_000).astype(np.int64))
    radial = np.concatenate([generator.integers(0, 2**32, 200_000), near_an_end, TOP - near_an_end])
    angular = generator.integers(0, 2**32, len(radial))
    radius, angle = np.sqrt(-2 * np.log((radial + 0.5) / 2**32)), 2 * np.pi * angular / 2**32
    error = np.abs(probe(build, "normal_pair", radial, angular)[:2] - radius * [np.sin(angle), np.cos(angle)])
    assert error[:, radius >= 0.045].max() < 1e-5
    assert error.max() < 1e-3


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_generator_compiles(architecture):
    _, binary = nvrtc(PROBE + KERNEL, architecture)
    assert b".text.each" in binary
