from abreast.model.kernels.attention import KeysAndValues as KeysAndValues  # SHIM
from abreast.model.packing import Prefix as Prefix  # SHIM
