from abreast.data.keys import permutation as shuffled  # SHIM
