from abreast.model.streaming import PartialLoader as Share  # noqa: F401  # SHIM
