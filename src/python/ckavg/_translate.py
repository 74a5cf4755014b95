"""Drop-ins for pytorch/translate's periodic averaging."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Callable

from ckavg._average import ring
from ckavg._command import CkavgError, PathLike, absolute, background, is_url

# For each checkpoint, the latest unfinished average that reads it.
_readers: dict[str, Future[str]] = {}
# A forked process would wait for ever for the averages that its parent has under way.
os.register_at_fork(after_in_child=_readers.clear)


def _place(path: PathLike) -> str:
    """The path with its folder resolved. The last name may be a link, and stays unresolved."""
    named = Path(path)
    return str(named.parent.resolve() / named.name)


def _delete(path: PathLike) -> None:
    if reader := _readers.pop(_place(path), None):
        wait([reader])
    named = Path(path)
    if named.is_dir() and not named.is_symlink():
        shutil.rmtree(named)
    elif os.path.lexists(named):
        named.unlink()
    elif named.parent.is_dir():
        # TensorFlow names a checkpoint by the prefix that its files share.
        of_bundle = re.escape(named.name) + r"\.(index|meta|data-\d{5}-of-\d{5})"
        for file in named.parent.iterdir():
            if re.fullmatch(of_bundle, file.name):
                file.unlink()


class ManagedCheckpoints:
    """The paths of the newest few checkpoints. With `auto_clear`, one that leaves is deleted."""

    def __init__(self, max_num_checkpoints: int, auto_clear: bool) -> None:
        if max_num_checkpoints < 1:
            raise ValueError(f"the capacity must be 1 or more, not {max_num_checkpoints}")
        self.auto_clear = auto_clear
        self.kept_checkpoints: deque[str] = deque(maxlen=max_num_checkpoints)

    def append(self, checkpoint_filename: PathLike) -> None:
        """A path that is already there moves to the newest place, and nothing is deleted."""
        path, kept = os.fspath(checkpoint_filename), self.kept_checkpoints
        if Path(path).name in ("", ".."):
            raise ValueError(f"{path!r} does not name a checkpoint")
        if self.auto_clear and is_url(path):
            raise ValueError("auto_clear deletes only local files. Use ckavg.ring's prune_inputs")
        for same in [old for old in kept if _place(old) == _place(path)]:
            kept.remove(same)
        leaving = kept[0] if len(kept) == kept.maxlen else None
        kept.append(path)
        if leaving is not None and self.auto_clear:
            _delete(leaving)

    def get_last_n(self, num_elements: int) -> list[str]:
        """Up to that many of the newest, oldest first."""
        capacity = self.kept_checkpoints.maxlen or 0
        if not 1 <= num_elements <= capacity:
            raise ValueError(f"the count must be 1 to {capacity}, not {num_elements}")
        return list(self.kept_checkpoints)[-num_elements:]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ManagedCheckpoints) and repr(self) == repr(other)

    def __repr__(self) -> str:
        return f"ManagedCheckpoints({self.kept_checkpoints}, auto_clear={self.auto_clear})"


def _window_of(args: Any) -> int:
    """Later versions of translate renamed this option."""
    for name in ("generate_bleu_eval_avg_checkpoints", "num_avg_checkpoints"):
        if getattr(args, name, None) is not None:
            return int(getattr(args, name))
    raise AttributeError("args needs num_avg_checkpoints or generate_bleu_eval_avg_checkpoints")


def _prepare(args: Any, extra_state: Mapping[str, Any]) -> tuple[list[str], Callable[[], str]]:
    """Reads the training state now, and gives the inputs and the work that is left."""
    window = 1 if args.no_epoch_checkpoints else _window_of(args)
    inputs = [absolute(path) for path in extra_state["last_checkpoints"].get_last_n(window)]
    save_dir, verbose = os.fspath(args.save_dir), args.log_verbose
    epoch, offset = extra_state["epoch"], extra_state["batch_offset"]
    folder, kept = absolute(save_dir), args.max_checkpoints_kept

    def save() -> str:
        result = ring(
            inputs,
            save_dir=folder,
            window=len(inputs),
            epoch=epoch,
            offset=offset,
            max_checkpoints_kept=kept,
        )
        filename = os.path.join(save_dir, os.path.basename(result.output))
        if verbose:
            print(f"| Averaged {len(result.inputs)} checkpoints into {filename}.", flush=True)
        return filename

    return inputs, save


def save_averaged_checkpoint(args: Any, extra_state: Mapping[str, Any]) -> str:
    """Averages the last checkpoints into `args.save_dir`, and gives the file's name."""
    wait(list(_readers.values()))
    return _prepare(args, extra_state)[1]()


def save_averaged_checkpoint_async(args: Any, extra_state: Mapping[str, Any]) -> Future[str]:
    """Runs `save_averaged_checkpoint` in the background. ManagedCheckpoints waits for the average
    before deleting one of its inputs, and Python waits for the average before exiting."""
    inputs, save = _prepare(args, extra_state)

    def times() -> list[int]:
        return [os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in inputs]

    def save_if_unchanged(asked: list[int]) -> str:
        try:
            if times() != asked:
                raise CkavgError("io", "a checkpoint was overwritten before it could be averaged")
            return save()
        except CkavgError as error:
            # Nobody need ever look at the future.
            print(f"ckavg: error: {error}", file=sys.stderr, flush=True)
            raise

    future = background("translate").submit(save_if_unchanged, times())
    for place in [place for place, reader in _readers.items() if reader.done()]:
        del _readers[place]
    _readers.update(dict.fromkeys(map(_place, inputs), future))
    return future
