import os

os.environ.update(
    OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_HUB_DISABLE_PROGRESS_BARS="1", DS_ACCELERATOR="cpu"
)

import gc

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the literals of all modules imported so far, so its examples would depend on the tests before.
providers._get_local_constants = providers.Constants


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage walks all of torch and transformers


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The guard is for the ranks that tests start. In pytest's own process it would outlive its test.
    monkeypatch.setattr("abreast.guard.install", lambda **_: None)
