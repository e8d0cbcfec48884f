from abreast.guard.records import from_json as decode  # noqa: F401  # SHIM
