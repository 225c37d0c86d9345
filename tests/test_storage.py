import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from robust_rlhf import RobustRLHFError
from robust_rlhf.io import storage
from robust_rlhf.io.storage import atomic, is_scratch
from robust_rlhf.io.workspace import lock_output_dir


def replace(folder, text):
    with atomic(folder) as draft:
        draft.mkdir()
        for name in ("weights", "notes"):
            (draft / name).write_text(text)


def replace_and_die(folder, renames):
    """As on a file system that cannot swap two folders in one step."""
    rename, done = Path.rename, []

    def rename_and_count(path, target):
        done.append(rename(path, target))
        if len(done) == renames:
            os.kill(os.getpid(), signal.SIGKILL)

    storage._exchange, Path.rename = lambda one, other: False, rename_and_count
    replace(folder, "new")


def texts(folder):
    return [file.read_text() for file in folder.iterdir() if not is_scratch(file)]


@pytest.mark.parametrize(("renames", "expected"), [(1, "old"), (2, "new"), (3, "new")])
@pytest.mark.parametrize("claim", [".", "model"])
def test_a_kill_while_a_folder_is_replaced_leaves_the_old_or_the_new_one_whole(tmp_path, renames, expected, claim):
    replace(tmp_path / "model", "old")
    process = multiprocessing.get_context("fork").Process(target=replace_and_die, args=(tmp_path / "model", renames))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    with lock_output_dir(tmp_path / claim):
        assert texts(tmp_path / "model") == [expected] * 2
    assert not list(tmp_path.glob(".replaced-*"))


@pytest.mark.parametrize("swaps", [True, False])
def test_a_claim_outlasts_the_replacement_of_its_folder(tmp_path, monkeypatch, swaps):
    if not swaps:
        monkeypatch.setattr(storage, "_exchange", lambda one, other: False)
    folder = tmp_path / "model"
    with lock_output_dir(folder):
        replace(folder, "new")
        with pytest.raises(RobustRLHFError, match="Another run"), lock_output_dir(folder):
            pass
    with lock_output_dir(folder):
        assert texts(folder) == ["new"] * 2
    assert list(tmp_path.iterdir()) == [folder]
