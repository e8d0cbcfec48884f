from abreast.model.saving import SpillFile as Spill  # SHIM
from abreast.model.saving import write_safetensors as write  # SHIM
