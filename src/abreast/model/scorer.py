from abreast.model.network import Outputs as Rewards  # SHIM
from abreast.model.network import Scorer as Scorer  # SHIM
