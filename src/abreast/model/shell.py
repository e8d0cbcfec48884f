from abreast.model.streaming import Fetch as Fetch  # SHIM
from abreast.model.streaming import is_streamed as is_streamed  # SHIM
from abreast.model.streaming import loaded as loaded  # SHIM
