import pytest

from abreast.guard.config import Settings


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "soon"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number"):
        Settings().update(None, timeout, None)


def test_the_environment_overrides_the_script(monkeypatch):
    monkeypatch.setenv("ABREAST_GUARD_TIMEOUT", "5")
    settings = Settings()
    settings.update(None, 1800, True)
    assert (settings.timeout, settings.strict) == (5, True)
    monkeypatch.setenv("ABREAST_GUARD_STRICT", "maybe")
    with pytest.raises(ValueError, match="ABREAST_GUARD_STRICT must be 0 or 1"):
        settings.update(None, None, None)
