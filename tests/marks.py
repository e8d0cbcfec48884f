import pytest


def usually(cases, *kept):
    """`cases` for `parametrize`. `make test` runs those that are `kept`, and `make test-all` the rest too."""
    assert set(kept) <= set(cases)
    return [case if case in kept else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
