from abreast.model.kernels.linear import ONEDNN_MIN_ELEMENTS as LEAST_ELEMENTS  # SHIM
from abreast.model.kernels.linear import matmul_float32 as in_float32  # SHIM
from abreast.model.kernels.linear import prepack as prepared  # SHIM
