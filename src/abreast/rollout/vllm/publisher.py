from abreast.rollout.vllm_weights import PROBE_TEXT as PROBE  # SHIM
from abreast.rollout.vllm_weights import WeightUpdater as Publisher  # SHIM
