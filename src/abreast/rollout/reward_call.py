from abreast.rollout.rewards import Columns as Columns  # SHIM
