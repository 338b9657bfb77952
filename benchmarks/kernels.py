"""Times the stand-alone kernels beside CuPy and JAX, after checking that they agree. Needs a GPU, JAX and cuBLAS.

python -m benchmarks.kernels [max_argmax] [complex_mac] [cross_covariance] [sample_field] [track]
"""

import argparse
import functools
import os
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cupy
import jax
import jax.numpy as jnp
import numpy as np

import cupf
from benchmarks.timing import copy_rate, drain, median_seconds
from cupf.device.cuda import device_info

ODF = Path(__file__).parents[1] / "examples/data/odf.npz"


def seconds(call, wait=drain):
    """Runs of 20 calls, or of 2 if one takes more than 5 ms."""
    slow = median_seconds(call, wait, repeats=1, warmups=1) > 5e-3
    return median_seconds(call, wait, calls=2 if slow else 20, repeats=3 if slow else 15, warmups=1)


def jax_seconds(function, *arrays):
    compiled, given = jax.jit(function), [jnp.asarray(array.get()) for array in arrays]
    return seconds(lambda: compiled(*given), jax.block_until_ready)


def normal(shape, dtype=np.float32):
    if np.dtype(dtype).kind == "c":
        return normal((*shape, 2), np.finfo(dtype).dtype).view(dtype)[..., 0]
    return cupy.random.standard_normal(shape, dtype=dtype)


def check_close(ours, theirs):
    assert float(abs(ours - theirs).max()) <= 1e-5 * float(abs(theirs).max())


def report(job, shape, ours, peers, measure, met):
    times = " | ".join("" if time is None else f"{time * 1e6:,.1f}" for time in (ours, *peers))
    print(f"| `{job}` | {shape} | {times} | {measure} | {'yes' if met else 'no'} |", flush=True)


def report_speedup(job, shape, ours, peers, target):
    speedup = min(peers) / ours
    report(job, shape, ours, peers, f"{speedup:.1f}× the faster peer ({target}×)", speedup >= target)


def max_argmax():
    rate = copy_rate()
    print(f"| copy | 2 GiB | | | | {rate / 1e9:,.0f} GB/s | |")
    for shape, axis in [((4, 8, 28), 0), ((8, 4096, 4096), 0), ((4096, 32768), 1), ((2**28,), 0), ((2**24, 8), 1)]:
        x, name = normal(shape), f"{shape}, axis {axis}"
        ours = functools.partial(cupf.max_argmax, x, axis)

        def peer(x, axis=axis):
            return x.max(axis), x.argmax(axis)

        assert all((mine == theirs).all() for mine, theirs in zip(ours(), peer(x), strict=True))
        time, peers = seconds(ours), (seconds(functools.partial(peer, x)), jax_seconds(peer, x))
        if x.size < 1000:
            report_speedup("max_argmax", name, time, peers, 2)
        else:
            share = sum(array.nbytes for array in (x, *ours())) / time / rate
            report("max_argmax", name, time, peers, f"{share:.0%} of the copy rate (85%)", share >= 0.85)


def complex_mac():
    jax_ways = [
        functools.partial(jnp.einsum, "bcij,fcij->bfij", precision="highest"),
        lambda x, h: (x[:, None] * h[None]).sum(2),
    ]
    targets = {(1, 1, 1, 4, 4): 2, (8, 3, 16, 512, 257): 4, (32, 64, 64, 64, 33): 1.4, (1, 32, 32, 256, 129): 2.2}
    for shape, target in targets.items():
        batch, channels, filters, *bins = shape
        x, h = (normal((rows, channels, *bins), np.complex64) for rows in (batch, filters))
        single, with_cupy = time_complex_mac(x, h)
        with_jax = min(jax_seconds(way, x, h) for way in jax_ways)
        report_speedup("complex_mac", f"{shape}, complex64", single, (with_cupy, with_jax), target)
        if channels > 1:
            x, h = x.astype(np.complex128), h.astype(np.complex128)
            double, with_cupy = time_complex_mac(x, h)
            with jax.enable_x64():
                peers = with_cupy, min(jax_seconds(way, x, h) for way in jax_ways)
            measure = f"{double / single:.2f} times complex64 (at most 2.3)"
            report("complex_mac", f"{shape}, complex128", double, peers, measure, double <= 2.3 * single)


def time_complex_mac(x, h):
    ours, peer = functools.partial(cupf.complex_mac, x, h), functools.partial(cupy.einsum, "bcij,fcij->bfij", x, h)
    check_close(ours(), peer())
    return seconds(ours), seconds(peer)


def cross_covariance():
    def by_product(source, target, partners, distances):
        return (source * (distances < 0.8)[:, None]).T @ target[partners]

    def by_sum(source, target, partners, distances):
        return ((source * (distances < 0.8)[:, None])[:, :, None] * target[partners][:, None]).sum(0)

    for pairs, target in [(10**5, 2), (10**7, 7)]:
        clouds = normal((pairs, 3)), normal((pairs, 3))
        matches = cupy.random.randint(0, pairs, pairs, np.int32), cupy.random.random(pairs, np.float32)
        ours = functools.partial(cupf.cross_covariance, *clouds, *matches, 0.8)
        check_close(ours(), by_product(*(cloud.astype(float) for cloud in clouds), *matches))
        peers = seconds(functools.partial(by_product, *clouds, *matches)), jax_seconds(by_sum, *clouds, *matches)
        report_speedup("cross_covariance", f"{pairs:,} pairs", seconds(ours), peers, target)


def sample_field():
    def peer(xp, field, voxels, condition, uniforms):
        draws = []
        for (i, j, k), uniform in zip(voxels.transpose(0, 2, 1), uniforms, strict=True):
            weights = xp.maximum(field[i, j, k], 0) * (condition.T[draws[-1]] if draws else 1)
            running = weights.cumsum(1)
            draws.append((running < (uniform * running[:, -1])[:, None]).sum(1))
        return xp.stack(draws)

    field = cupy.random.random((101, 108, 101, 1000), np.float32)
    voxels = cupy.stack([cupy.random.randint(0, extent, (9, 100_000), np.int32) for extent in field.shape[:3]], -1)
    arrays = field, voxels, cupy.random.randint(0, 2, (1000, 1000)).astype(np.float32)
    draws, uniforms = cupf.sample_field(*arrays), cupy.random.random((9, 100_000), np.float32)
    assert (draws >= 0).all() and arrays[2][draws[1:], draws[:-1]].all()
    ours = seconds(lambda: cupf.sample_field(*arrays))
    peers = seconds(lambda: peer(cupy, *arrays, uniforms)), jax_seconds(functools.partial(peer, jnp), *arrays, uniforms)
    name = f"100,000 walkers, 9 steps, {field.shape}"
    report("sample_field", name, ours, peers, f"{ours * 1e3:.2f} ms (at most 2)", ours <= 2e-3)


def track():
    odf = np.load(ODF)
    field, directions, mask = odf["field"], odf["directions"], odf["mask"]
    starts, headings = (np.resize(rows, (10**6, 3)) for rows in (np.argwhere(mask), directions[field[mask].argmax(1)]))
    arrays = [cupy.asarray(array) for array in (field, directions, starts, headings)]
    ours = functools.partial(cupf.track, *arrays, step_size=0.25, mask=cupy.asarray(mask), seed=1)
    time = seconds(ours)
    rate = int(ours().lengths.sum()) / time
    report(
        "track",
        "1,000,000 walkers in `odf.npz`",
        time,
        (None, None),
        f"{rate / 1e6:.0f} million steps/s (100)",
        rate >= 1e8,
    )


def main():
    jobs = {job.__name__: job for job in (max_argmax, complex_mac, cross_covariance, sample_field, track)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(jobs)}; all by default")
    rows = parser.parse_args().rows
    if unknown := set(rows) - set(jobs):
        parser.error(f"there are no rows {sorted(unknown)}; choose from {list(jobs)}")
    card = device_info(cupy.cuda.runtime.getDevice()).name
    print(f"{card}, CuPy {cupy.__version__}, JAX {jax.__version__}; µs a call\n")
    print("| Job | Shape | cupf | CuPy | JAX | Result (target) | Met |\n|-|-|-:|-:|-:|-|-|")
    for row in rows or jobs:
        jobs[row]()


if __name__ == "__main__":
    main()
