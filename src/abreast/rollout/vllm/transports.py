from abreast.rollout.vllm_weights import FolderTransport as Folder  # SHIM
from abreast.rollout.vllm_weights import NcclTransport as Nccl  # SHIM
