"""Replacing several files of a folder at one instant, while its other files stay where they are.

No system call does that, but one link can be replaced at an instant. So each name first becomes a link
through `.switch/current`, which leads to the old files. Then `current` is turned to the new ones, and the
links give way to the files again. Wherever a kill falls, every reader finds all the old files or all the new.
"""

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from rawkernels._files import sync_file, sync_folder

AREA = ".switch"


def switch(folder: Path, staged: Path, dropped: Collection[Path], last: Sequence[Path]) -> None:
    """Move the files under `staged` into `folder`, and remove the `dropped` that they do not replace.

    A file system without links gets them one by one. The `last` names then go first and come back last,
    so that a mixture is never taken for whole.
    """
    area, new = folder / AREA, _files_under(staged)
    for name in new:
        sync_file(staged / name)
    try:
        (area / "old").mkdir(parents=True)
        staged.rename(area / "new")
        if _has_links(area):
            _through_links(folder, sorted({*new, *dropped}))
        else:
            _one_by_one(folder, new, dropped, last)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Put plain files in place of the links of a switch, whether or not it came to its turn."""
    area = folder / AREA
    if not area.is_dir() or area.is_symlink():
        return
    for name in sorted({*_files_under(area / "old"), *_files_under(area / "new")}):
        path, current = folder / name, area / "current" / name
        if path.is_symlink() and os.readlink(path) == os.path.relpath(current, path.parent):
            if current.exists():
                current.replace(path)
            else:
                _remove(folder, name)
    sync_folder(folder)
    shutil.rmtree(area)


def _has_links(area: Path) -> bool:
    try:
        for _ in range(2):  # Windows may make a link to a folder, and yet not replace it
            _point(area / "current", area / "old", area)
    except OSError:
        return False
    return True


def _through_links(folder: Path, names: list[Path]) -> None:
    area = folder / AREA
    for name in names:
        if (folder / name).is_file():
            _keep(folder / name, area / "old" / name)
    for side in area / "old", area / "new", area:
        sync_folder(side)
    for name in names:
        _point(folder / name, area / "current" / name, area)
    sync_folder(folder)
    _point(area / "current", area / "new", area)
    sync_folder(area)


def _one_by_one(folder: Path, new: list[Path], dropped: Collection[Path], last: Sequence[Path]) -> None:
    for name in (*last, *(name for name in dropped if name not in new)):
        _remove(folder, name)
    for name in (*(name for name in new if name not in last), *last):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / AREA / "new" / name).replace(folder / name)


def _point(path: Path, target: Path, area: Path) -> None:
    """Make `path` a link to `target` in one step, whatever it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (area / "link").symlink_to(os.path.relpath(target, path.parent))
    (area / "link").replace(path)


def _keep(path: Path, second_name: Path) -> None:
    second_name.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(path.resolve(), second_name)
    except OSError:  # it lies on another disk, or this one has no hard links
        shutil.copy2(path, second_name)
        sync_file(second_name)


def _remove(folder: Path, name: Path) -> None:
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # unless it holds more
        for parent in name.parents[:-1]:
            (folder / parent).rmdir()


def _files_under(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
