from abreast.model.introspection import find_blocks as of  # SHIM
