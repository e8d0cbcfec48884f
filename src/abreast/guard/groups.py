from abreast.guard.intercept import HOST_BACKENDS as ON_HOST  # noqa: F401  # SHIM
