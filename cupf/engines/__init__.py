"""What runs a Program. `base` states the contract, and each engine has a folder."""

from cupf.device.cuda import Device
from cupf.engines.base import Engine
from cupf.engines.cuda.engine import CudaEngine
from cupf.engines.numpy.engine import NumpyEngine

ENGINES: dict[str, type[Engine]] = {"numpy": NumpyEngine, "cuda": CudaEngine}


def engine_for(device: Device) -> str:
    """The name of the engine that runs on it."""
    return "numpy" if device.index is None else "cuda"
