"""Imports the optional packages where they are used."""

import importlib
from typing import Any


def require(module: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{needed_by} needs {package}. Run pip install {package}.") from error
