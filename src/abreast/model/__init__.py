"""Loading, running and saving any transformers decoder, with no model code of our own.

`network` runs a model over a micro-batch. It packs the samples into a prefix tree (`packing`), replaces the model's
attention (`attention`), and computes log-probs without whole logits (`head`). `probe` finds out which of these, and
which of the `kernels`, give a model's own results.
"""
