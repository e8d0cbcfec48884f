from functools import partial

import pytest

from tests.guard.jobs import Forker


@pytest.fixture(scope="package")
def forker():
    server = Forker()
    yield server
    server.close()


@pytest.fixture
def run(forker, tmp_path):
    return partial(forker.run, tmp_path)
