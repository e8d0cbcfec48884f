from abreast.rollout.generator import LocalGenerator as Sampler  # SHIM
