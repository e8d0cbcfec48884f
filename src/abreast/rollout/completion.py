from abreast.rollout.sources import Completion as Completion  # SHIM
