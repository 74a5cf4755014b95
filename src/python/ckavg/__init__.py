"""Averages neural network checkpoints, by way of the ckavg executable that it ships."""

from ckavg import callbacks
from ckavg._arrays import iter_weights, load
from ckavg._average import (
    Diagnostic,
    Input,
    Result,
    TensorCounts,
    Weighting,
    average,
    average_checkpoints,
    merge,
    ring,
)
from ckavg._batch_norm import recompute_batch_norm
from ckavg._command import CkavgError, executable
from ckavg._inspect import CheckpointInfo, Difference, RunInfo, diff, inspect
from ckavg._models import LoadResult, average_into
from ckavg._search import SearchResult, Trial, search
from ckavg._translate import (
    ManagedCheckpoints,
    save_averaged_checkpoint,
    save_averaged_checkpoint_async,
)

# The build reads the version from here.
__version__ = "0.1.0"

__all__ = [
    "CheckpointInfo",
    "CkavgError",
    "Diagnostic",
    "Difference",
    "Input",
    "LoadResult",
    "ManagedCheckpoints",
    "Result",
    "RunInfo",
    "SearchResult",
    "TensorCounts",
    "Trial",
    "Weighting",
    "average",
    "average_checkpoints",
    "average_into",
    "callbacks",
    "diff",
    "executable",
    "inspect",
    "iter_weights",
    "load",
    "merge",
    "recompute_batch_norm",
    "ring",
    "save_averaged_checkpoint",
    "save_averaged_checkpoint_async",
    "search",
]
