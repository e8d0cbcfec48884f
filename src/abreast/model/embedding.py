from abreast.model.kernels.linear import ensure_grad as gradient_of  # SHIM
