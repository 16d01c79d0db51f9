"""Files are whole or absent, and the cache always has a place."""

import os
import time

import platformdirs
import pytest

from rawkernels._cache import cache_root
from rawkernels._files import writing


@pytest.mark.parametrize("durable", [True, False])
def test_of_two_writers_the_later_to_finish_wins_whole(tmp_path, durable):
    path = tmp_path / "new folder" / ("é" * 120)
    with writing(path, "w", durable) as slow:
        slow.write("slow, ")
        with writing(path, "w", durable) as quick:
            quick.write("quick")
        assert path.read_text() == "quick"
        slow.write("but whole")
    assert path.read_text() == "slow, but whole"
    assert list(path.parent.iterdir()) == [path]


def test_an_error_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), writing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_what_a_killed_writer_left_is_removed_once_it_is_old(tmp_path):
    path, old, recent = (tmp_path / name for name in ("[a]", ".[a].1.partial", ".[a].2.partial"))
    old.touch()
    recent.touch()
    os.utime(old, (time.time() - 7200,) * 2)
    with writing(path):
        pass
    assert set(tmp_path.iterdir()) == {path, recent}


def test_a_user_without_a_home_gets_a_private_cache(monkeypatch):
    def homeless(name):
        raise RuntimeError("Could not determine home directory")

    monkeypatch.delenv("RAWKERNELS_CACHE_DIR", raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_path", homeless)
    assert cache_root() == cache_root() and cache_root().stat().st_mode & 0o777 == 0o700


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with writing(path) as file:
            file.write(b"through")
        assert reader.read() == b"through"
    assert path.is_fifo()
