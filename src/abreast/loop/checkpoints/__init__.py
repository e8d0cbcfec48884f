"""Checkpoints. They hold nothing that is per rank, so rank 0 writes them alone. See docs/checkpoints.md."""
