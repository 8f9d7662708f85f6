"""The constants that this copy of the package is compiled for."""

from kernels_numba.gpu.runtime import target

DTYPE = target.constants["DTYPE"]
FROM_PROBS = bool(target.constants["FROM_PROBS"])
EDITED = bool(target.constants["EDITED"])
ALIGNED = bool(target.constants["ALIGNED"])
LARGE = bool(target.constants["LARGE"])
THREADS = target.constants["THREADS"]
RESIDENT = target.constants["RESIDENT"]
