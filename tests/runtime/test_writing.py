"""Full disks and read-only stores."""

import errno
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import TINY, options

from trojbench import InputError
from trojbench.engine.store import Store
from trojbench.runtime.writing import whole_or_nothing, write_files

RUN = ["run", "--attack", "badnet", "--workers", 1, *options(TINY, {"admit_asr": 0})]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def publish(folder, files):
    with whole_or_nothing(folder, "list.json") as draft:
        write_files(draft, files)


@contextmanager
def room_for(size):
    """The kernel refuses to let any file grow past `size`."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_only_files_of_the_last_writer_are_replaced(tmp_path):
    publish(tmp_path, {"kept": "1", "dropped": "1"})
    (tmp_path / "mine").write_text("0")
    publish(tmp_path, {"kept": "2", "sub/new": "2"})
    found = contents(tmp_path)
    assert found.pop("list.json") and found == {"kept": b"2", "mine": b"0", "sub": False, "sub/new": b"2"}


@pytest.mark.parametrize("failing_move", range(6))
def test_a_failure_at_any_move_is_undone(tmp_path, monkeypatch, failing_move):
    publish(tmp_path, {"kept": "1", "dropped": "1"})
    before, move, moves = contents(tmp_path), shutil.move, iter(range(100))

    def flaky(source, target):
        if next(moves) == failing_move:
            raise OSError(errno.ENOSPC, "No space left on device")
        return move(source, target)

    monkeypatch.setattr(shutil, "move", flaky)
    with pytest.raises(InputError, match=f"{tmp_path}: No space left"):
        publish(tmp_path, {"kept": "2", "sub/new": "2"})
    assert contents(tmp_path) == before


def test_a_folder_in_the_way_is_left_alone(tmp_path):
    write_files(tmp_path, {"a": "old", "b/mine": "0"})
    with pytest.raises(InputError, match="b: something other than a file"):
        publish(tmp_path, {"a": "new", "b": "new"})
    assert contents(tmp_path) == {"a": b"old", "b": False, "b/mine": b"0"}


def test_a_disk_that_fills_leaves_the_old_report(cli):
    assert cli(*RUN, "--models", 2)[0] == cli(*RUN)[0] == 0
    before = contents(Path("results"))
    with room_for(len(before["report.html"]) // 2):
        code, _, error = cli(*RUN, "--models", 2)
    assert code == 2 and "Cannot write to results" in error and contents(Path("results")) == before


def test_a_failed_export_can_be_tried_again(cli, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("trojbench.workflows.export._write_images", fill_up)
        code, _, error = cli(*RUN, "--export", "new/zoo")
    assert code == 2 and "new/zoo: No space left" in error and not Path("new").exists()
    assert cli(*RUN, "--export", "new/zoo")[0] == 0


def test_a_read_only_store_serves_what_it_holds(cli, monkeypatch, tmp_path):
    store, access = tmp_path / "store", os.access
    assert cli(*RUN)[0] == 0

    def refusing(call):
        def refuse(path, *arguments, **options):
            if Path(path).is_relative_to(store):
                raise OSError(errno.EROFS, "Read-only file system")
            return call(path, *arguments, **options)

        return refuse

    for name in ("utime", "mkdir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(os, "access", lambda path, mode: access(path, mode) and not Path(path).is_relative_to(store))
    assert cli(*RUN, "--out", "again")[0] == 0
    assert Path("again/models.csv").read_text() == Path("results/models.csv").read_text()
    for more in (["--models", 2], ["--set", "dataset.width=12"]):
        code, _, error = cli(*RUN, *more)
        assert code == 2 and str(store) in error and "is read-only" in error


def test_a_new_store_on_a_full_disk_is_named(tmp_path):
    with room_for(0), pytest.raises(OSError, match=str(tmp_path)):
        Store.open(tmp_path)
