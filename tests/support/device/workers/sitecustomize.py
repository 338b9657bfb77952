"""Python runs this as it starts, if `other_machines` has put its folder on the path.

A worker of a process pool or of Dask must give the bits of the test that started it, so it needs the same kernels.
"""

import sys

if "--multiprocessing-fork" in sys.orig_argv:
    from support.device.other_machines import imitate, inherited

    imitate(inherited())
