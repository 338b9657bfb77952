"""Looks for cliffs: the linear model from 100 to 2^24 particles, on both sides of every change of kernel."""

import itertools

from benchmarks.cases import Case

FILTERS = (1, 16, 256, 4096)
# A block doubles past 128 to 2,048 particles. Tiles begin past 4,096, grow past 2^18, and are grouped past 2^21.
BOUNDARIES = (128, 256, 512, 1024, 2048, 4096, 2**18, 2**21)
SIZES = sorted({100, 2**14, 2**16, 2**20, 2**22, 2**24, *BOUNDARIES, *(size + 1 for size in BOUNDARIES)})
# The series shortens only where a call's fixed cost is too small to pass for growth.
CASES = [
    Case("linear", "float32", filters, particles, 3, steps=1000 if filters * particles <= 2**22 else 200)
    for filters, particles in itertools.product(FILTERS, SIZES)
    if filters * particles <= 2**26
]


def findings(cases: list[Case], seconds: list[tuple[float, float]]) -> list[str]:
    ours = {(case.filters, case.particles): pair[0] for case, pair in zip(cases, seconds, strict=True)}
    neighbours = [(a, b) for a, b in itertools.pairwise(ours) if a[0] == b[0]]
    jumps = {b: ours[b] / ours[a] for a, b in neighbours if b[1] == a[1] + 1}
    growths = {b: ours[b] / ours[a] * a[1] / b[1] for a, b in neighbours if b[1] > a[1] + 1}
    leads = {shape: theirs / mine for shape, (mine, theirs) in zip(ours, seconds, strict=True)}

    def worst(what: str, values: dict, pick=max) -> str:
        filters, particles = shape = pick(values, key=values.get)
        return f"{what}: {values[shape]:.2f}×, at {filters:,} × {particles:,}"

    return [
        worst("Largest jump across a boundary", jumps),
        worst("Largest growth in the time of a particle, elsewhere", growths),
        worst("Smallest lead over JAX", leads, min),
        worst("Largest lead over JAX", leads),
    ]


def plot(cases: list[Case], seconds: list[tuple[float, float]], card: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for colour, filters in enumerate(FILTERS):
        rows = [(case.particles, *pair) for case, pair in zip(cases, seconds, strict=True) if case.filters == filters]
        particles, ours, theirs = zip(*rows, strict=True)
        axes.loglog(particles, [1e6 * each for each in ours], f"C{colour}.-", label=f"{filters:,} filter(s), cupf")
        axes.loglog(particles, [1e6 * each for each in theirs], f"C{colour}:", label=f"{filters:,} filter(s), JAX")
    axes.set(xlabel="particles in a filter", ylabel="µs a step", title=f"Linear model, float32, {card}")
    axes.grid(alpha=0.3)
    figure.legend(fontsize="small", ncols=4, loc="outside lower center")
    figure.savefig(path, dpi=110)
