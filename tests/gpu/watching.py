"""What the tests of GPU paths share."""

import logging

import pytest
import torch

cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU"))
GAP = "sampling/sampling_logp_difference/mean"


def warnings_from_now():
    """A list that the library's warnings are added to, in a process that `caplog` does not reach."""
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("abreast").addHandler(handler)
    return messages


def update(outcome):
    return torch.cat([(outcome.end[name] - start).flatten() for name, start in outcome.start.items()])


def distance(expected, actual):
    """Between two runs' updates, as a share of the expected one."""
    return ((update(actual) - update(expected)).norm() / update(expected).norm()).item()
