"""Engines whose passes communicate: FSDP2, and DeepSpeed's ZeRO."""
