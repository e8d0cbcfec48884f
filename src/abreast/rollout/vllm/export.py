from abreast.rollout.vllm_weights import export_weights as exported  # SHIM
