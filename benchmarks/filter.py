"""Times the filter's public calls on a GPU, beside a peer in JAX, and prints the tables of docs/speed.md.

python -m benchmarks.filter                       everything
python -m benchmarks.filter table jobs            some sections: table, jobs, settings, wide, sweep
python -m benchmarks.filter linear-float32 step   the rows and jobs whose names begin so
python -m benchmarks.filter sweep-256x            the sweep for 256 filters
python -m benchmarks.filter wide-robot wide-numpy some of the wide models; wide-numpy needs no GPU
"""

import argparse
import functools
import itertools
import math
import sys
from collections.abc import Iterable

from benchmarks import counters, settings, sweep
from benchmarks.cases import TABLE, Case, measure
from benchmarks.jobs import JOBS
from benchmarks.timing import copy_rate
from benchmarks.wide import rows as wide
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
    parser.add_argument("rows", nargs="*", default=["table", "jobs", "settings", "wide", "sweep"])
    parser.add_argument("--no-peer", action="store_true", help="leave out JAX, and the wide models' peer in NumPy")
    parser.add_argument("--no-counters", action="store_true", help="leave out the shares, which need Nsight Compute")
    parser.add_argument("--picture", default="sweep.png", help="where the sweep's plot goes")
    parser.add_argument("--tiny", action="store_true", help="try the wide models at tiny sizes, on the CPU")
    given = parser.parse_args()
    swept = {f"sweep-{case.filters}x{case.particles}": case for case in sweep.CASES}
    names = [case.label for case in TABLE] + [*JOBS, "table", "jobs", "settings", *swept]
    every = names + [row.label for row in wide.ROWS]
    for row in given.rows:
        if not any(name.startswith(row) for name in every):
            parser.error(f"no row begins with {row!r}. The rows are {', '.join(every)}")

    def wanted(*labels: str) -> bool:
        return any(label.startswith(tuple(given.rows)) for label in labels)

    if given.tiny and wanted(*names):
        parser.error("--tiny is only for the wide models. Pass it with 'wide', or with rows that begin so.")
    wide_rows, faults = wide.with_bases([row for row in wide.ROWS if wanted(row.label)]), []
    if given.tiny:
        wide_rows = [row.tiny() for row in wide_rows]
    on_gpu = wanted(*names) or any(row.device == "cuda" for row in wide_rows)
    say(name := device_info(choose("cuda").index).name if on_gpu else "CPU")
    if jobs := [job for label, job in JOBS.items() if wanted(label, "jobs")]:
        print_table(["Job", "Measured", "Target"], ([title, *job()] for title, job in jobs))
    if cases := [case for case in TABLE if wanted(case.label, "table")]:
        table(cases, not given.no_peer, not given.no_counters)
    if wanted("settings"):
        users_settings()
    if wide_rows:
        print_table(wide.HEADER, wide.table(wide_rows, not given.no_peer, faults))
    if cases := [case for label, case in swept.items() if wanted(label)]:
        size_sweep(cases, not given.no_peer, name, given.picture)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
