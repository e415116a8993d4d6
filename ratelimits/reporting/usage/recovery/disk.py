"""Files that outlive a process, in a folder that only its OS user can open.

All of that user's sites share the folder and its bounds. Every function raises OSError.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

MAX_BYTES = 256 * 2**20
KEPT = 3 * 86_400  # seconds; history remembers for longer which batches it has had
_BLOCK = 4096  # the least that a file takes
_UNFINISHED = ".part"


def write(name: str, body: bytes) -> None:
    """Nobody sees a part of it. When the folder is full, the earlier files stay."""
    if not hasattr(os, "geteuid"):
        raise PermissionError("This system cannot say who owns a file.")
    folder = _folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    _check(folder, folder.lstat(), stat.S_IFDIR)
    unfinished, now = folder / f"{name}{_UNFINISHED}", time.time()
    try:
        with open(unfinished, "xb", opener=_open_private) as file:
            file.write(body)
            file.flush()
            os.utime(file.fileno(), (now, now))  # a network disk has its own clock
            os.fsync(file.fileno())
        # Counted after writing, so that processes which stop together cannot all find room.
        if sum(max(size, _BLOCK) for _, size in _unexpired(folder)) > MAX_BYTES:
            raise OSError(f"{folder} is full.")
        unfinished.replace(folder / name)
    finally:
        unfinished.unlink(missing_ok=True)


def names() -> list[str]:
    if not (hasattr(os, "geteuid") and os.path.lexists(folder := _folder())):
        return []
    _check(folder, folder.lstat(), stat.S_IFDIR)
    return [name for name, _ in _unexpired(folder) if not name.endswith(_UNFINISHED)]


def read(name: str) -> bytes:
    path = _folder() / name
    with open(path, "rb", opener=_open_private) as file:
        _check(path, os.fstat(file.fileno()), stat.S_IFREG)
        return file.read()


def remove(name: str) -> None:
    (_folder() / name).unlink(missing_ok=True)


def _folder() -> Path:
    """Not `tempfile`'s, which could differ between processes, since it depends on what is full."""
    return Path(os.environ.get("TMPDIR") or "/tmp", f"ratelimits-{os.geteuid()}")


def _unexpired(folder: Path) -> Iterator[tuple[str, int]]:
    """Names and sizes. The other files are removed."""
    for path in list(folder.iterdir()):
        with contextlib.suppress(FileNotFoundError):  # another process has taken it
            facts = path.lstat()
            if not stat.S_ISREG(facts.st_mode):
                continue
            if time.time() - facts.st_mtime > KEPT:
                path.unlink()
            else:
                yield path.name, facts.st_size


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _check(path: Path, facts: os.stat_result, kind: int) -> None:
    is_private = facts.st_uid == os.geteuid() and not facts.st_mode & 0o077
    if stat.S_IFMT(facts.st_mode) != kind or not is_private:
        raise PermissionError(f"{path} is not this user's alone.")
