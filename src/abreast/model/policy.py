from abreast.model.network import Outputs as Outputs  # SHIM
from abreast.model.network import Policy as Policy  # SHIM
from abreast.model.network import Routing as Routing  # SHIM
