from abreast.data.plan import MIN_SHARED_PREFIX as LEAST_SHARED  # SHIM
from abreast.data.plan import PrefixNode as Trunk  # SHIM
from abreast.data.plan import build_prefix_tree as nest  # SHIM
from abreast.data.plan import input_length as reach  # SHIM
from abreast.data.plan import shared_prefix as stem  # SHIM
from abreast.data.sample import common_length as common_length  # SHIM
