from abreast.rollout.vllm_client import VLLMClient as Client  # SHIM
