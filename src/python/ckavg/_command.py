"""Runs the executable, and turns its JSON into values and exceptions."""

from __future__ import annotations

import fcntl
import functools
import io
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Union

PathLike = Union[str, "os.PathLike[str]"]

# These keep their underscores, as in the tool that they come from.
_UNDERSCORED = {"model_dir", "output_dir", "max_count"}

# The command has only the negative of each of these: normalize=False is --no-normalize.
_ON_BY_DEFAULT = {"normalize", "verify", "fsync"}


class CkavgError(Exception):
    """`kind` is one of the kinds of the command's JSON errors, such as "mismatch".

    For a file that could not be read or written, `cause` may be "missing", "denied" or "transient".
    """

    def __init__(self, kind: str, message: str, cause: str | None = None) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message
        self.cause = cause

    def __str__(self) -> str:
        return self.message


def executable() -> str:
    """The program that the package ships, or the one that $CKAVG_EXECUTABLE names."""
    return os.environ.get("CKAVG_EXECUTABLE") or str(Path(__file__).parent / "bin" / "ckavg")


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A temporary folder that by default is not in /tmp, since that is often in memory."""
    return tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR") or "/var/tmp")


@functools.cache
def _thread(process: int, purpose: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=1, thread_name_prefix=f"ckavg-{purpose}")


def background(purpose: str) -> ThreadPoolExecutor:
    """The one thread for a purpose, which runs its tasks in order.

    The thread is made at its first use in each process, because a fork copies no threads.
    """
    return _thread(os.getpid(), purpose)


def is_url(path: PathLike) -> bool:
    """True also for a URL that lost a slash when it was made a Path, as in s3:/bucket."""
    known = "s3[an]?|gc?s|hf|https?|az|azure|abfss?|wasbs?|file"
    return re.match(rf"({known}):/|[a-z0-9+.-]+://", os.fspath(path), re.IGNORECASE) is not None


def absolute(path: PathLike) -> str:
    return os.fspath(path) if is_url(path) else os.path.abspath(path)


def path_words(paths: PathLike | Iterable[PathLike]) -> list[str]:
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else paths
    words = [os.fspath(path) for path in listed]
    return ["./" + word if word.startswith("-") else word for word in words]


@functools.lru_cache
def _flags_of(program: str, command: str) -> set[str]:
    done = subprocess.run([program, command, "--help"], capture_output=True, text=True, check=True)
    return set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", done.stdout, re.MULTILINE))


def _with_falses_spelled_out(command: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each False that needs a flag, such as verify=False, by that flag."""
    spelled = {name: value for name, value in options.items() if name not in _ON_BY_DEFAULT}
    for name in _ON_BY_DEFAULT & options.keys():
        if options[name] is not None and not options[name]:
            spelled[f"no_{name}"] = True
    ranks = command == "search" or options.get("best") or options.get("until") == "best"
    for name, opposite in ("maximize", "minimize"), ("minimize", "maximize"):
        if ranks and options.get(name) is False and options.get(opposite) is None:
            spelled[opposite] = True
    return spelled


def option_words(command: str, options: Mapping[str, Any]) -> list[str]:
    """drop_optimizer=True gives --drop-optimizer, and key=["a", "b"] gives --key twice."""
    words = []
    for name, value in _with_falses_spelled_out(command, options).items():
        flag = "--" + (name if name in _UNDERSCORED else name.replace("_", "-"))
        if value is True:
            words.append(flag)
        elif value is None or value is False or (isinstance(value, (list, tuple)) and not value):
            # The command never sees this option, so it cannot be the one to reject a misspelt name.
            if flag not in _flags_of(executable(), command):
                raise CkavgError("usage", f"there is no option '{flag}'")
        elif name in ("weights", "input_widths", "range") and not isinstance(value, str):
            words.append(f"{flag}={','.join(repr(float(weight)) for weight in value)}")
        else:
            values = value if isinstance(value, (list, tuple)) else [value]
            words += [f"{flag}={os.fspath(v) if isinstance(v, os.PathLike) else v}" for v in values]
    return words


class Conversation:
    """The lines of JSON that a running command prints, and the answers that it reads."""

    def __init__(self, process: subprocess.Popen[bytes], errors: Any) -> None:
        self._process = process
        self._errors = errors

    def read(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            status = self._process.wait()
            self._errors.seek(0)
            said = self._errors.read().decode(errors="replace")[-1000:]
            raise CkavgError("internal", f"ckavg ended with status {status}. {said}".strip())
        message: dict[str, Any] = json.loads(line)
        if "error" in message:
            error = message["error"]
            raise CkavgError(error["kind"], error["message"], error.get("cause"))
        return message

    def read_into(self, buffer: memoryview) -> None:
        assert isinstance(self._process.stdout, io.BufferedReader)
        if self._process.stdout.readinto(buffer) < len(buffer):
            self.read()  # The command has ended, and this raises the error that says so.

    def answer(self, line: str) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(" ".join(line.split()).encode(errors="replace") + b"\n")
        self._process.stdin.flush()


def _widen(pipe: Any) -> None:
    """Lets a pipe hold several pieces of a tensor, so that the command need not wait at each."""
    set_pipe_size = 1031  # Linux's F_SETPIPE_SZ, which Python 3.9 has no name for.
    with suppress(OSError):  # The user's pipes may have reached their limit.
        fcntl.fcntl(pipe, set_pipe_size, 1 << 20)


@contextmanager
def start(command: str, words: Iterable[str]) -> Iterator[Conversation]:
    argv = [executable(), command, "--json", *words]
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=errors) as process,
    ):
        try:
            _widen(process.stdout)
            yield Conversation(process, errors)
        except BaseException:
            # SIGTERM rather than SIGKILL lets the command remove its unfinished output.
            process.terminate()
            # The command may be waiting to print more.
            assert process.stdout is not None
            process.stdout.close()
            process.wait()
            raise


def call(command: str, words: Iterable[str]) -> dict[str, Any]:
    with start(command, words) as conversation:
        return conversation.read()
