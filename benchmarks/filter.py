"""Times the filter's public calls on a GPU, beside a peer in JAX, and prints the tables of docs/speed.md.

python -m benchmarks.filter                       everything
python -m benchmarks.filter table jobs            some sections: table, jobs, settings, sweep
python -m benchmarks.filter linear-float32 step   the rows and jobs whose names begin so
python -m benchmarks.filter sweep-256x            the sweep for 256 filters
"""

import argparse
import functools
import itertools
import math
from collections.abc import Iterable

from benchmarks import counters, settings, sweep
from benchmarks.cases import TABLE, Case, measure
from benchmarks.jobs import JOBS
from benchmarks.timing import copy_rate
from cupf.device.cuda import choose, device_info

say = functools.partial(print, flush=True)


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    say(f"\n| {' | '.join(header)} |\n|{'-|' * len(header)}")
    for row in rows:
        say(f"| {' | '.join(row)} |")


def shape_of(filters: int, particles: int) -> str:
    power = particles >= 2**20 and particles.bit_count() == 1
    return f"{filters:,} × " + (f"2^{particles.bit_length() - 1}" if power else f"{particles:,}")


def compared(case: Case, ours: float, theirs: float) -> list[str]:
    row = [case.name, case.dtype, shape_of(case.filters, case.particles), f"{ours * 1e6:,.2f}"]
    if math.isnan(theirs):
        return [*row, "", "", ""]
    target = f"{case.target}×" + (", missed" if theirs / ours < case.target else "")
    return [*row, f"{theirs * 1e6:,.1f}", f"{theirs / ours:.1f}×", target]


def table(cases: list[Case], peer: bool, counted: bool) -> None:
    seconds = list(measure(cases, peer))
    rows = [compared(case, *pair) for case, pair in zip(cases, seconds, strict=True)]
    header = ["Model", "dtype", "Filters × particles", "cupf, µs a step", "JAX", "Ratio", "Target"]
    if counted and (counts := counters.count_a_step(cases)):
        limits = counters.instruction_rate(), copy_rate()
        say(f"\nLimits: {limits[0] / 1e9:,.0f} G warp instructions and {limits[1] / 1e9:,.0f} GB a second")
        header += ["Share of instructions", "Share of bytes"]
        for row, count, (ours, _) in zip(rows, counts, seconds, strict=True):
            row += [f"{used / (limit * ours):.0%}" for used, limit in zip(count, limits, strict=True)]
    print_table(header, rows)


def users_settings() -> None:
    times = iter(f"{ours * 1e6:,.1f}" for ours, _ in measure(settings.CASES, peer=False))
    rows = ([name, *(next(times) for _ in settings.SHAPES)] for name in settings.SETTINGS)
    print_table(["Linear model, µs a step", *(shape_of(*shape) for shape in settings.SHAPES)], rows)


def size_sweep(cases: list[Case], peer: bool, name: str, picture: str) -> None:
    printed, kept = itertools.tee(measure(cases, peer))
    rows = (compared(case, *pair)[2:] for case, pair in zip(cases, printed, strict=True))
    print_table(["Filters × particles", "cupf, µs a step", "JAX", "Ratio", "Target"], rows)
    if len(cases) == len(sweep.CASES):
        seconds = list(kept)
        say("", *sweep.findings(cases, seconds), sep="\n")
        sweep.plot(cases, seconds, name, picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=["table", "jobs", "settings", "sweep"])
    parser.add_argument("--no-peer", action="store_true", help="leave out JAX")
    parser.add_argument("--no-counters", action="store_true", help="leave out the shares, which need Nsight Compute")
    parser.add_argument("--picture", default="sweep.png", help="where the sweep's plot goes")
    given = parser.parse_args()
    swept = {f"sweep-{case.filters}x{case.particles}": case for case in sweep.CASES}
    names = [case.label for case in TABLE] + [*JOBS, "table", "jobs", "settings", *swept]
    for row in given.rows:
        if not any(name.startswith(row) for name in names):
            parser.error(f"no row begins with {row!r}. The rows are {', '.join(names)}")

    def wanted(*labels: str) -> bool:
        return any(label.startswith(tuple(given.rows)) for label in labels)

    say(name := device_info(choose("cuda").index).name)
    if jobs := [job for label, job in JOBS.items() if wanted(label, "jobs")]:
        print_table(["Job", "Measured", "Target"], ([title, *job()] for title, job in jobs))
    if cases := [case for case in TABLE if wanted(case.label, "table")]:
        table(cases, not given.no_peer, not given.no_counters)
    if wanted("settings"):
        users_settings()
    if cases := [case for label, case in swept.items() if wanted(label)]:
        size_sweep(cases, not given.no_peer, name, given.picture)


if __name__ == "__main__":
    main()
