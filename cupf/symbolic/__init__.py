"""NumPy on symbols: values that record what is computed from them."""

from cupf.symbolic import (
    composed,  # noqa: F401  (they teach NumPy's functions to traced values)
    functions,  # noqa: F401  (they teach NumPy's functions to traced values)
    indexing,  # noqa: F401  (they teach NumPy's functions to traced values)
)
