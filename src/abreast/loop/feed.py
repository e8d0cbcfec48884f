from abreast.loader import SKIPPED as SKIPPED  # SHIM
from abreast.loader import create_loader as prepare  # noqa: F401  # SHIM
