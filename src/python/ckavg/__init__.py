"""Averages neural network checkpoints, by way of the ckavg executable that it ships."""

from ckavg._average import (
    Diagnostic,
    Input,
    Result,
    TensorCounts,
    average,
    average_checkpoints,
    ring,
)
from ckavg._command import CkavgError, executable
from ckavg._search import SearchResult, Trial, search
from ckavg._translate import (
    ManagedCheckpoints,
    save_averaged_checkpoint,
    save_averaged_checkpoint_async,
)
from ckavg._weights import average_into, load

__all__ = [
    "CkavgError",
    "Diagnostic",
    "Input",
    "ManagedCheckpoints",
    "Result",
    "SearchResult",
    "TensorCounts",
    "Trial",
    "average",
    "average_checkpoints",
    "average_into",
    "executable",
    "load",
    "ring",
    "save_averaged_checkpoint",
    "save_averaged_checkpoint_async",
    "search",
]
