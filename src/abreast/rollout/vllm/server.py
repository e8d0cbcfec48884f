from abreast.rollout.vllm_client import ServerInfo as Setup  # SHIM
