"""Losses and advantages, as pure functions of tensors.

Tokens are flat: the tokens of a micro-batch's sequences lie end to end, and `owner` gives each one's sequence.
A loss is returned per token. The caller weighs it with the counts of the whole global batch.
"""
