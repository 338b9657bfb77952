"""A robot that could be anywhere on a floor plan finds itself from its laser scans and odometry.

This is Monte Carlo localisation with a likelihood field (Thrun, Burgard and Fox 2005, Probabilistic Robotics).
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_fill_holes, distance_transform_edt

import cupf
from cupf.distributions import Normal

CELL = 0.05  # all lengths are in metres
# Walls and furniture, as (west, south, east, north).
BLOCKS = [
    (2.0, 2.0, 18.0, 2.2), (2.0, 2.0, 2.2, 12.0), (17.8, 2.0, 18.0, 9.0), (2.0, 11.8, 14.0, 12.0),
    (13.8, 8.8, 14.0, 12.0), (13.8, 8.8, 18.0, 9.0), (7.0, 2.0, 7.2, 4.0), (7.0, 5.4, 7.2, 7.0),
    (2.0, 6.8, 4.6, 7.0), (6.0, 6.8, 10.0, 7.0), (12.4, 2.0, 12.6, 5.5), (8.6, 9.6, 8.8, 12.0),
    (2.2, 2.2, 3.0, 4.2), (9.0, 2.2, 11.0, 3.0), (15.0, 4.6, 15.8, 5.4), (3.2, 9.8, 4.8, 10.6),
    (11.6, 10.2, 12.0, 10.6),
]  # fmt: skip
ROUTE = [(16.8, 3.2), (16.6, 7.0), (12.0, 7.0), (9.5, 4.8), (5.3, 4.6), (5.3, 8.2), (11.0, 8.6)]


@dataclass
class Robot(cupf.Model):
    """The state is the pose: east, north and heading."""

    free: np.ndarray  # the places where it may start, (cells, 2)
    distances: np.ndarray  # from each cell to the nearest wall, [east, north]
    bearings: np.ndarray  # of the beams, from the heading
    blur: float = 0.4  # how far from a wall a beam may seem to end
    stray: float = 0.1  # the weight of a beam that ends nowhere near one, as on a passer-by
    # Neighbouring beams say much the same. Counted in full, one scan would give all the weight to one particle, before
    # any is near the truth. So a scan is tempered, to count as this many independent beams.
    worth: float = 4.0
    angles = (2,)

    def initial(self, step):
        return np.append(step.rng.choice(self.free), step.rng.uniform(-np.pi, np.pi))

    def transition(self, pose, step):
        heading, forward = pose[2] + step.inputs["turn"], step.inputs["forward"]
        moved = np.stack([pose[0] + forward * np.cos(heading), pose[1] + forward * np.sin(heading), heading])
        return Normal(moved, [0.07, 0.07, 0.04])

    def log_density(self, ranges, pose, step):
        east = pose[0] + ranges * np.cos(pose[2] + self.bearings)
        north = pose[1] + ranges * np.sin(pose[2] + self.bearings)
        i = np.clip(np.floor(east / CELL), 0, self.distances.shape[0] - 1)
        j = np.clip(np.floor(north / CELL), 0, self.distances.shape[1] - 1)
        return self.worth * np.mean(np.log(self.stray + np.exp(-0.5 * (self.distances[i, j] / self.blur) ** 2)))


def floor_plan():
    """True at walls, [east, north]. The margin round the building keeps a beam that leaves the map off its walls."""
    walls = np.zeros((400, 280), bool)
    for west, south, east, north in np.round(np.array(BLOCKS) / CELL).astype(int):
        walls[west:east, south:north] = True
    return walls


def robot_on(walls, bearings):
    indoors = binary_fill_holes(walls) & ~walls
    return Robot((np.argwhere(indoors) + 0.5) * CELL, CELL * distance_transform_edt(~walls), bearings)


def scan(walls, pose, bearings):
    """Walks along each beam to the first wall."""
    reach, directions = np.arange(0, 20, CELL / 2), pose[2] + bearings[:, None]
    i = np.clip((pose[0] + reach * np.cos(directions)) / CELL, 0, walls.shape[0] - 1).astype(int)
    j = np.clip((pose[1] + reach * np.sin(directions)) / CELL, 0, walls.shape[1] - 1).astype(int)
    return reach[walls[i, j].argmax(axis=1)]


def make_drive(walls, bearings, seed=1, n_steps=60):
    """The scans and odometry of a drive along the route, both noisy, and the true poses."""
    rng, corners = np.random.default_rng(seed), np.array(ROUTE)
    along = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
    east, north = (np.interp(np.linspace(0, along[-1], n_steps + 1), along, each) for each in corners.T)
    headings = np.unwrap(np.arctan2(np.diff(north), np.diff(east)))
    poses = np.column_stack([east[1:], north[1:], headings])
    odometry = {
        "turn": rng.normal(np.diff(headings, prepend=headings[0]), 0.02),
        "forward": rng.normal(np.hypot(np.diff(east), np.diff(north)), 0.03),
    }
    scans = rng.normal([scan(walls, pose, bearings) for pose in poses], 0.03)
    blocked = rng.random(scans.shape) < 0.05  # by things that are not on the plan
    return np.where(blocked, scans * rng.random(scans.shape), scans), odometry, poses


def locate(robot, scans, odometry, n_particles, **options):
    """The estimated pose after each scan, the spread of its position, and some particles, drawn by their weights."""
    pf, rng = cupf.ParticleFilter(robot, n_particles, **options), np.random.default_rng(0)
    poses, spreads, clouds = [], [], {}
    for k, ranges in enumerate(scans):
        now = pf.step(ranges, inputs={name: values[k] for name, values in odometry.items()})
        poses.append(now.mean)
        spreads.append(np.sqrt(now.var[:2].sum()))
        if k + 1 in (1, 3, 8):
            particles, log_weights = (a if pf.device == "cpu" else a.get() for a in (pf.particles, pf.log_weights))
            weights = np.exp(log_weights.astype(float))
            clouds[k + 1] = rng.choice(particles, 3000, p=weights / weights.sum())
    return np.array(poses), np.array(spreads), clouds


def main():
    import matplotlib.pyplot as plt

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, help="by default 40,000, or a million on a GPU")
    parser.add_argument("--scans", type=int, default=60, choices=range(8, 61), metavar="8..60", help="stop early")
    given = parser.parse_args()

    walls, bearings = floor_plan(), np.radians(np.arange(360))
    robot = robot_on(walls, bearings)
    scans, odometry, truth = make_drive(walls, bearings)
    scans, truth = scans[: given.scans], truth[: given.scans]
    device = cupf.ParticleFilter(robot, 1).device
    n_particles = given.particles or (40_000 if device == "cpu" else 1_000_000)
    poses, spreads, clouds = locate(robot, scans, odometry, n_particles, dtype="float32", seed=1)
    errors = np.linalg.norm(poses[:, :2] - truth[:, :2], axis=1)
    print(f"{n_particles:,} particles and {len(bearings)} beams, on {device}")
    print(f"After {len(scans)} scans the estimate is {errors[-1]:.2f} m off, with a spread of {spreads[-1]:.2f} m")

    figure, axes = plt.subplots(2, 2, figsize=(12, 9), layout="constrained")
    *early, last = axes.flat
    for ax in axes.flat:
        ax.imshow(walls.T, origin="lower", cmap="Greys", extent=(0, len(walls) * CELL, 0, len(walls.T) * CELL))
        ax.set(xlim=(1, 19), ylim=(1, 13), xlabel="east (m)", ylabel="north (m)")
    for ax, (count, cloud) in zip(early, clouds.items(), strict=True):
        ax.plot(*cloud[:, :2].T, ".", markersize=2, alpha=0.4, label="particles")
        ax.plot(*truth[count - 1, :2], "r+", markersize=14, label="the robot")
        ax.set(title=f"After scan {count}")
    east, north, heading = poses[-1]
    ends = east + scans[-1] * np.cos(heading + bearings), north + scans[-1] * np.sin(heading + bearings)
    last.plot(*truth[:, :2].T, "r", linewidth=1, label="true path")
    last.plot(*poses[spreads < 0.5, :2].T, "o", markersize=3, label="estimate, once settled")
    last.plot(*ends, ".", markersize=3, label="the last scan")
    last.set(title=f"After scan {len(scans)}")
    early[0].legend(loc="upper right")
    last.legend(loc="upper right", fontsize="small")
    figure.savefig("robot.png", dpi=120)
    print(f"Plot: {Path('robot.png').resolve()}")


if __name__ == "__main__":
    main()
