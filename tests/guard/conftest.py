from functools import partial

import pytest

from tests.guard.jobs import ForkServer


@pytest.fixture(scope="package")
def fork_server():
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture
def run(fork_server, tmp_path):
    return partial(fork_server.run, tmp_path)
