"""From files to rows, from rows to samples, and from a batch of samples to the plan of a step.

Everything here is a pure function of data, config and seed. Nothing communicates.
"""
