from abreast.data.rows import BadRowError as BadRowError  # SHIM
from abreast.data.rows import LocatedRow as Located  # noqa: F401  # SHIM
