"""Proximal policy optimisation, driven by a script's own loop or by `train`."""
