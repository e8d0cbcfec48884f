"""The training methods, one file each. `interface.py` has the types that they are written in."""
