"""Callbacks that save an average at each of a trainer's checkpoints, in the background."""

from typing import TYPE_CHECKING, Any

from ckavg.callbacks._averager import SavedAverage

if TYPE_CHECKING:
    from ckavg.callbacks._lightning import LightningCallback
    from ckavg.callbacks._trainer import TrainerCallback

__all__ = ["LightningCallback", "SavedAverage", "TrainerCallback"]


# Each imports its framework, so it is loaded only when it is asked for.
def __getattr__(name: str) -> Any:
    if name == "TrainerCallback":
        from ckavg.callbacks._trainer import TrainerCallback

        return TrainerCallback
    if name == "LightningCallback":
        from ckavg.callbacks._lightning import LightningCallback

        return LightningCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
