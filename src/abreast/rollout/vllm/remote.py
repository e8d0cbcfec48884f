from abreast.rollout.vllm_client import VLLMGenerator as Remote  # SHIM
