import os
import subprocess
import sys

import pytest

SHOW_IMPORTS = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "


def abreast(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "abreast", *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize("arguments", [["--help"], ["guard", "--help"]])
def test_help_does_not_import_torch(arguments):
    code = f"{SHOW_IMPORTS}from abreast.cli import main; main({arguments})"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("usage: abreast")
    assert result.stdout.endswith("\nFalse\n")


@pytest.mark.slow
@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_command_keeps_its_arguments_and_its_status(separator):
    words = ["--strict", "--", "a b", "$HOME;*", "-h"]
    code = f"{SHOW_IMPORTS}import os; print(sys.argv[1:], os.environ['ABREAST_GUARD_TIMEOUT']); sys.exit(7)"
    result = abreast("guard", "--timeout", "5", *separator, sys.executable, "-c", code, *words)
    assert (result.returncode, result.stdout) == (7, f"{words} 5.0\nFalse\n")


@pytest.mark.slow
def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    result = abreast("guard", sys.executable, "-c", "pass", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.stdout == "customised\n" * 2  # in `abreast`, and in its command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "required: COMMAND"),
        (["guard"], 2, "required: COMMAND"),
        (["guard", "--timeout", "0", "true"], 2, "--timeout"),
        (["guard", "no-such-program"], 127, "cannot run no-such-program"),
    ],
)
def test_a_bad_command_line_is_explained(arguments, status, message):
    result = abreast(*arguments)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr
