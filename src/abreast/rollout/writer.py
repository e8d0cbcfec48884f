from abreast.rollout.generator import Generator as Writer  # SHIM
from abreast.rollout.generator import generate as one_turn  # SHIM
