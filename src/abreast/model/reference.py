from abreast.model.network import Reference as Reference  # SHIM
