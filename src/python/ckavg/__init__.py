"""Averages neural network checkpoints, by way of the ckavg executable that it ships."""

from ckavg import callbacks
from ckavg._average import (
    Diagnostic,
    Input,
    Result,
    TensorCounts,
    Weighting,
    average,
    average_checkpoints,
    ring,
)
from ckavg._batch_norm import recompute_batch_norm
from ckavg._command import CkavgError, executable
from ckavg._search import SearchResult, Trial, search
from ckavg._translate import (
    ManagedCheckpoints,
    save_averaged_checkpoint,
    save_averaged_checkpoint_async,
)
from ckavg._weights import average_into, load

# The build reads the version from here.
__version__ = "0.1.0"

__all__ = [
    "CkavgError",
    "Diagnostic",
    "Input",
    "ManagedCheckpoints",
    "Result",
    "SearchResult",
    "TensorCounts",
    "Trial",
    "Weighting",
    "average",
    "average_checkpoints",
    "average_into",
    "callbacks",
    "executable",
    "load",
    "recompute_batch_norm",
    "ring",
    "save_averaged_checkpoint",
    "save_averaged_checkpoint_async",
    "search",
]
