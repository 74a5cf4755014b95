"""Reads a trainer's checkpoint, which is a file or a folder, on a disk or at a URL.

Only Lightning saves to URLs. It does so through fsspec, which therefore is installed and has the
user's credentials, so this module uses fsspec too.
"""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

from ckavg._command import is_url

# Each sampled file's digest, by the file's name within the checkpoint.
Fingerprint = dict[str, str]

_FILES_SAMPLED = 8
_SAMPLES_OF_A_FILE = 16
_SAMPLE_BYTES = 16 << 10


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    filesystem, path = fsspec.core.url_to_fs(url)
    filesystem.invalidate_cache()
    return filesystem, path


def files_in(path: Path) -> list[Path]:
    return [file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]


def exists(checkpoint: str) -> bool:
    if not is_url(checkpoint):
        return os.path.exists(checkpoint)
    filesystem, path = _filesystem(checkpoint)
    return bool(filesystem.exists(path))


def _digest(file: Any, size: int) -> str:
    digest = hashlib.sha256(str(size).encode())
    last_start = max(size - _SAMPLE_BYTES, 0)
    for start in sorted(
        {last_start * n // _SAMPLES_OF_A_FILE for n in range(_SAMPLES_OF_A_FILE + 1)}
    ):
        file.seek(start)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def fingerprint(checkpoint: str) -> Fingerprint:
    """Samples the largest files. Unlike times and inodes, the result survives a copy of the run."""
    if is_url(checkpoint):
        filesystem, root = _filesystem(checkpoint)
        sizes = {name: item["size"] for name, item in filesystem.find(root, detail=True).items()}
    else:
        filesystem, root = None, str(Path(checkpoint))
        sizes = {str(file): file.stat().st_size for file in files_in(Path(root))}
    if not sizes:
        raise FileNotFoundError(f"{checkpoint} has no files")
    digests = {}
    for name in sorted(sizes, key=lambda name: (-sizes[name], name))[:_FILES_SAMPLED]:
        with filesystem.open(name, cache_type="none") if filesystem else open(name, "rb") as file:
            digests[name.removeprefix(root)] = _digest(file, sizes[name])
    return digests


def are_same(a: Fingerprint, b: Fingerprint) -> bool:
    """True also if one lacks some files, as when the user has deleted an old optimizer."""
    shared = a.keys() & b.keys()
    return bool(shared) and all(a[name] == b[name] for name in shared)


def _link_or_copy_file(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # A mounted bucket has no hard links.
        shutil.copy2(source, target)


def link_or_copy(checkpoint: str, target: Path) -> None:
    if is_url(checkpoint):
        filesystem, path = _filesystem(checkpoint)
        filesystem.get(path, str(target), recursive=filesystem.isdir(path))
    elif os.path.isdir(checkpoint):
        shutil.copytree(checkpoint, target, copy_function=_link_or_copy_file)
    else:
        _link_or_copy_file(checkpoint, target)
