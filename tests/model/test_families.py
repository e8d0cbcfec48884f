"""The page of families is current, and what it says of each holds."""

import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest

from abreast.model.probe import probe_policy
from abreast.model.routing import find_routers
from abreast.rollout.generator import LocalGenerator, generate
from abreast.rollout.sampling import Request, SamplingParams
from abreast.rollout.sources import Completion

pytestmark = pytest.mark.slow
DOCS = Path(__file__).parents[2] / "docs"
SCRIPT = runpy.run_path(str(DOCS / "families.py"))


def test_the_page_is_current_and_every_fast_family_is_fused(caplog):
    assert SCRIPT["page"]() == (DOCS / "families.md").read_text()
    assert "keeps its own blocks" not in caplog.text


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "granitemoehybrid", "minimax_m2", "nemotron_h"])
def test_each_kind_of_router_is_recorded_and_replayed(family):
    policy = dataclasses.replace(probe_policy(SCRIPT["tiny_model"](family)), sampler_routing="replay")
    params = SamplingParams(5, frozenset())
    ((sequence,),) = generate(LocalGenerator(params, 4, lambda: None), policy, [Request(np.arange(2, 9), [0])])
    sample = Completion.from_sequence(sequence, params).to_sample(np.ones(5, bool))
    experts = sample.per_token["experts"]
    assert experts.shape == (5, len(find_routers(policy.model)), 2)
    with policy.running(learn=False):
        same, other = (policy.score([sample.with_values(experts=(experts + shift) % 4)]) for shift in (0, 1))
    assert (same.rerouted.max(), other.rerouted.min() > 0) == (0, True)
    assert same.log_probs.tolist() == pytest.approx(sequence.log_probs, abs=1e-5)
    assert other.log_probs.tolist() != same.log_probs.tolist()
