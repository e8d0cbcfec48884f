"""Using a trained model: talk to it, evaluate it, export it. See docs/after-training.md.

Each takes a `run`: a model, an adapter, a checkpoint or a run's `output_dir`, or a name on the hub.
"""
