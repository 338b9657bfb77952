"""The robot's filter, written by hand in NumPy for all the particles at once."""

import numpy as np

from benchmarks.wide import models as m


class RobotFilter:
    def __init__(self, y: np.ndarray, particles: int, dtype: str):
        robot = m.Robot(y.shape[1])
        self.y, self.bearings, self.distances = (array.astype(dtype) for array in (y, robot.bearings, robot.distances))
        self.particles, self.dtype = particles, dtype

    def log_weights(self, ranges: np.ndarray, poses: np.ndarray) -> np.ndarray:
        east, north, heading = poses[:, :, None]
        directions = heading + self.bearings
        i = np.clip((east + ranges * np.cos(directions)) / m.CELL, 0, m.CELLS - 1).astype(np.intp)
        j = np.clip((north + ranges * np.sin(directions)) / m.CELL, 0, m.CELLS - 1).astype(np.intp)
        found = self.distances.take(i * m.CELLS + j)
        return m.TEMPERING * np.log(m.STRAY + np.exp(found**2 / -m.TWICE_VARIANCE)).sum(axis=1)

    def __call__(self, seed: int = 1) -> float:
        """The log-likelihood."""
        rng, particles, log_likelihood = np.random.default_rng(seed), self.particles, 0.0
        poses = rng.normal(m.START, m.START_SD, (particles, 3)).T.astype(self.dtype, order="C")
        for ranges in self.y:
            poses[0] += m.STRIDE * np.cos(poses[2])
            poses[1] += m.STRIDE * np.sin(poses[2])
            poses[2] += m.TURN
            poses += m.SLIP * rng.standard_normal(poses.shape, self.dtype)
            log_weights = self.log_weights(ranges, poses)
            weights = np.exp(log_weights - (top := log_weights.max()))
            cdf = np.cumsum(weights, dtype=np.float64)
            log_likelihood += float(top) + np.log(cdf[-1] / particles)
            _mean = (poses * weights).sum(axis=1) / cdf[-1]
            ends = np.ceil(cdf / cdf[-1] * particles - rng.random()).astype(np.intp)
            poses = np.repeat(poses, np.diff(ends, prepend=0), axis=1)
        return log_likelihood
