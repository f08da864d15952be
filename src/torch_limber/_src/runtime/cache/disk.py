"""The cache on disk: named byte strings, which survive damage, full disks and other processes.

A file is the SHA-256 of its name and contents, and then the contents. It appears whole or not at all, by a rename.
Programs are machine code, so a file is read only if nobody but this user could have written it.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from ... import interrupts, tuning

_SUFFIX = ".limber"

_has_warned = False
_written_since_pruning = tuning.MOST_BYTES_ON_DISK


def directory() -> Path:
    return _directory(os.environ.get("LIMBER_CACHE_DIR"))


@functools.cache
def _directory(chosen: str | None) -> Path:
    return Path(chosen or platformdirs.user_cache_dir("torch-limber")).expanduser()


def size() -> int:
    """How many bytes the cache holds."""
    return sum(status.st_size for _, status in _entries())


def digest(*parts: str | bytes) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        hashed.update(len(data).to_bytes(8, "little") + data)
    return hashed.hexdigest()


def has(name: str) -> bool:
    return os.path.exists(directory() / (name + _SUFFIX))


def load(name: str) -> bytes | None:
    path = directory() / (name + _SUFFIX)
    try:
        with path.open("rb") as file:
            status, seal, contents = os.fstat(file.fileno()), file.read(64), file.read()
    except interrupts.unless_signalled(OSError):
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022 or seal != digest(name, contents).encode():
        return None
    with interrupts.suppress(OSError):
        path.touch()  # pruning spares what was used last
    return contents


def store(name: str, contents: bytes) -> None:
    global _has_warned, _written_since_pruning
    try:
        directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, dir=directory())
        try:
            with open(descriptor, "wb") as file:
                file.write(digest(name, contents).encode() + contents)
            os.replace(temporary, directory() / (name + _SUFFIX))
        finally:
            Path(temporary).unlink(missing_ok=True)
    except interrupts.unless_signalled(OSError) as error:
        if not _has_warned:
            _has_warned = True
            advice = "so the next run will compile again. Set LIMBER_CACHE_DIR to a folder that it can write to"
            warnings.warn(f"limber cannot write to its cache ({error}), {advice}.", stacklevel=1)
        return
    _written_since_pruning += len(contents)
    if _written_since_pruning >= tuning.MOST_BYTES_ON_DISK // 16:
        _written_since_pruning = 0
        _prune()


@contextlib.contextmanager
def claim(name: str) -> Iterator[None]:
    """Waits while another process or thread is making an entry, so that a host's ranks compile each program once."""
    path = directory() / f"{name}.lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a lock, the worst is a second compile
            directory().mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path, timeout=tuning.LONGEST_CLAIM, mode=0o600, poll_interval=0.01))
            stack.callback(path.unlink, missing_ok=True)
        yield


def _entries() -> list[tuple[Path, os.stat_result]]:
    found = []
    for path in directory().glob("*" + _SUFFIX):
        with interrupts.suppress(OSError):  # another process may be pruning too
            found.append((path, path.stat()))
    return found


def _prune() -> None:
    room = tuning.MOST_BYTES_ON_DISK - tuning.MOST_BYTES_ON_DISK // 16
    for path, status in sorted(_entries(), key=lambda entry: -entry[1].st_mtime):
        room -= status.st_size
        if room < 0:
            with interrupts.suppress(OSError):
                path.unlink()
