"""The command's flags as keyword arguments, for editors and type checkers.

`ckavg COMMAND --help` says what each does. A test keeps the two in step.
"""

from collections.abc import Sequence
from typing import Literal, Optional, TypedDict, Union

from ckavg._command import PathLike

# A flag that can be repeated.
Texts = Union[str, Sequence[str], None]
Numbers = Union[str, Sequence[float], None]
# A count of bytes, or a text such as "500MB".
Size = Union[int, str, None]


class SharedOptions(TypedDict, total=False):
    # Which checkpoints.
    last: Optional[int]
    best: Optional[int]
    metric: Optional[str]
    metrics_from: Optional[PathLike]
    maximize: Optional[bool]
    minimize: Optional[bool]
    since: Optional[int]
    until: Union[int, Literal["best"], None]
    min_gap: Optional[int]
    pattern: Optional[str]
    allow_fewer: bool
    per_run: bool
    # Which tensors, and how they are combined.
    weighting: Optional[str]
    input_widths: Numbers
    key: Texts
    include: Texts
    exclude: Texts
    align: bool
    rename: Texts
    lora: Optional[Literal["factors", "exact"]]
    missing: Optional[Literal["donor", "mean"]]
    integers: Optional[Literal["mean", "keep"]]
    accumulate: Optional[Literal["float64"]]
    # Merging.
    base: Optional[PathLike]
    method: Optional[Literal["mean", "slerp", "model-stock", "ties", "dare-linear", "dare-ties"]]
    density: Optional[float]
    scale: Optional[float]
    seed: Optional[int]
    # The output.
    dtype: Optional[str]
    drop_optimizer: bool
    for_inference: bool
    format: Optional[Literal["same", "torch", "libtorch", "safetensors", "state-dict"]]
    max_shard_size: Size
    overwrite: bool
    # How the command runs.
    quiet: bool
    threads: Optional[int]
    buffer: Size
    fsync: bool
    no_fsync: bool
    verify: bool
    no_verify: bool
    strict: bool
    allow: Texts


class InputOptions(SharedOptions, total=False):
    """The options of `ckavg average`, except THUMT's `path`, which `load` has as a parameter."""

    weights: Numbers
    weights_for: Texts
    normalize: bool
    no_normalize: bool
    metadata_from: Optional[Literal["first", "last"]]
    part: Optional[str]
    inputs_from: Optional[PathLike]
    dry_run: bool
    # fairseq's.
    num_epoch_checkpoints: Optional[int]
    num_update_checkpoints: Optional[int]
    num_best_checkpoints: Optional[int]
    checkpoint_upper_bound: Optional[int]
    # OpenNMT-tf's.
    model_dir: Optional[PathLike]
    output_dir: Optional[PathLike]
    max_count: Optional[int]
    # THUMT's.
    checkpoints: Optional[int]
    gpu: Optional[int]


class AverageOptions(InputOptions, total=False):
    path: Optional[PathLike]


class RingOptions(SharedOptions, total=False):
    running: Union[Literal["mean"], float, None]
    max_checkpoints_kept: Optional[int]
    prune_inputs: bool
    suffix: Optional[str]
    resumed_from: Optional[str]


class SearchOptions(SharedOptions, total=False):
    strategy: Optional[Literal["window", "greedy", "mix"]]
    range: Numbers
    keep_optimizer: bool
    max_evals: Optional[int]
    scores: Optional[PathLike]
    scorer_name: Optional[str]
    plot: Optional[PathLike]
    cache: Size


class MergeOptions(TypedDict, total=False):
    seed: Optional[int]
    dtype: Optional[str]
    for_inference: bool
    format: Optional[Literal["same", "torch", "libtorch", "safetensors", "state-dict"]]
    max_shard_size: Size
    overwrite: bool
    part: Optional[str]
    dry_run: bool
    quiet: bool
    threads: Optional[int]
    buffer: Size
    fsync: bool
    no_fsync: bool
    verify: bool
    no_verify: bool
    strict: bool
    allow: Texts
