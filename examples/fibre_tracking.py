"""Tracks fibres through a small brain scan with `cupf.track`, and draws them in fibre_tracking.png.

    python examples/fibre_tracking.py [--gpu] [--walkers 8]

data/odf.npz holds fibre orientations derived from DIPY's small_64D scan (BSD-3-Clause).
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from mpl_toolkits.mplot3d.art3d import Line3DCollection

import cupf


def draw(fibres, visits):
    figure = plt.figure(figsize=(11, 5), layout="constrained")
    space = figure.add_subplot(1, 2, 1, projection="3d", xlim=(0, 9), ylim=(0, 9), zlim=(0, 9))
    segments = np.concatenate([np.stack([points[:-1], points[1:]], axis=1) for points in fibres])
    steps = np.abs(segments[:, 1] - segments[:, 0])
    space.add_collection3d(Line3DCollection(segments, colors=steps / steps.max(), linewidths=0.6))
    space.set(title="The longest tracks: red along x, green y, blue z", xlabel="x", ylabel="y", zlabel="z")
    plane = figure.add_subplot(1, 2, 2, title="Points in each column of voxels", xlabel="x", ylabel="y")
    figure.colorbar(plane.imshow(visits.sum(axis=2).T, origin="lower", cmap="magma"))
    figure.savefig("fibre_tracking.png", dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--walkers", type=int, default=8, help="from each voxel")
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    if options.walkers < 1:
        parser.error("--walkers must be at least 1")
    xp = np
    if options.gpu:
        import cupy as xp
    odf = np.load(Path(__file__).parent / "data/odf.npz")
    field, directions, mask = (xp.asarray(odf[name]) for name in ("field", "directions", "mask"))

    # Walkers set out from the centre of every voxel in the mask, along its strongest direction.
    _, strongest = cupf.max_argmax(field[mask], axis=1)
    starts, headings = (rows.repeat(options.walkers, axis=0) for rows in (xp.argwhere(mask), directions[strongest]))
    rules = {"step_size": 0.25, "max_angle": 30, "mask": mask, "seed": 1}
    fibres = cupf.track(field, directions, starts, headings, **rules, both_ways=True)
    longest = np.argsort(fibres.lengths.tolist())[-400:]
    draw([np.array(fibres[n].tolist()) for n in longest], np.array(fibres.visits.tolist()))

    # The figure from DIPY is for walkers that go one way.
    halves = cupf.track(field, directions, starts, headings, **rules)
    dipy = np.average(np.arange(len(odf["dipy_step_counts"])), weights=odf["dipy_step_counts"])
    print(f"{len(halves)} walkers took {float(halves.lengths.mean()):.2f} steps on average; DIPY's take {dipy:.2f}")


if __name__ == "__main__":
    main()
