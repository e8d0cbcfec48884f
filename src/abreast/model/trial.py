from abreast.model.kernels.check import UNSUPPORTED_ERRORS as REFUSALS  # SHIM
from abreast.model.kernels.check import KernelCheck as Trial  # SHIM
from abreast.model.kernels.check import raise_if_fault as raise_if_fault  # SHIM
