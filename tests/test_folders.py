"""The file lock, and publishing files into a folder."""

from pathlib import Path

import pytest

from abreast import InputError, folders


def publish(files, error=None, **options):
    def fill(staging):
        for name, text in files.items():
            (staging / name).write_text(text)
        if error:
            raise error

    folders.publish(Path("out"), fill, staging=Path("staging"), markers=("marker",), **options)


def contents(folder="."):
    return {name: Path(folder, name).read_text() for name in folders.files_in(Path(folder))}


def test_a_lock_excludes_another_until_it_is_released():
    lock = folders.Lock(Path("lock"))
    with pytest.raises(BlockingIOError):
        folders.Lock(Path("lock"))
    lock.release()
    folders.Lock(Path("lock")).release()
    assert contents() == {}


def test_publishing_replaces_its_own_and_stale_files_and_leaves_the_rest():
    publish({"marker": "1", "stale": "1", "other": "1"})
    publish({"marker": "2"}, replaces=lambda _: folders.Replaced(["stale"], Path("kept")))
    assert contents() == {"out/marker": "2", "out/other": "1", "kept/marker": "1", "kept/stale": "1"}


@pytest.mark.parametrize(("error", "raised"), [(OSError("no room"), InputError), (KeyError("a bug"), KeyError)])
def test_a_failure_leaves_the_folder_as_it_was(error, raised):
    publish({"marker": "1"})
    with pytest.raises(raised):
        publish({"marker": "2", "weights": "2"}, error)
    assert contents() == {"out/marker": "1"}


def test_a_directory_is_never_replaced_by_a_file():
    Path("out/marker").mkdir(parents=True)
    Path("out/marker/mine").write_text("1")
    with pytest.raises(InputError, match="Is a directory"):
        publish({"marker": "2"})
    assert contents() == {"out/marker/mine": "1"}
