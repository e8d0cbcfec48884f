from abreast.data.chat import DroppedError as DroppedError  # SHIM
