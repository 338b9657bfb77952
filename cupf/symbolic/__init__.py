"""NumPy on symbols: values that record what is computed from them."""

from cupf.symbolic import functions  # noqa: F401  (importing it fills the table of NumPy's functions)
