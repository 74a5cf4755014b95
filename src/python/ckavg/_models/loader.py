"""Loads tensors into a torch module, all of them or none.

A damaged input may show only at the last byte. So every tensor is first *staged*: held on the CPU
in the model's own dtype and, for a sharded model, as this rank's shard alone. The staged tensors
take as much memory as the model does, and the model changes only once all of them are there.
"""

from __future__ import annotations

import mmap
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ckavg._command import CkavgError
from ckavg._models.fit import best_fit
from ckavg._models.translations import Step, Tensors
from ckavg._stream import TensorInfo

# The size of the temporary through which a tensor and its staged values trade places.
_SWAP_BYTES = 1 << 20
_MAPPED_BYTES = 1 << 20


def _is_sharded(tensor: torch.Tensor) -> bool:
    sharding = sys.modules.get("torch.distributed.tensor")
    return sharding is not None and isinstance(tensor, sharding.DTensor)


def _local(tensor: Any) -> Any:
    return tensor.detach().to_local() if _is_sharded(tensor) else tensor.detach()


def _swap(a: torch.Tensor, b: torch.Tensor) -> None:
    if a.nbytes > _SWAP_BYTES:
        axis = a.shape.index(max(a.shape))
        for halves in zip(a.chunk(2, axis), b.chunk(2, axis)):
            _swap(*halves)
    else:
        old = a.clone()
        a.copy_(b)
        b.copy_(old)


def _dtype_of(info: TensorInfo) -> torch.dtype:
    dtype = getattr(torch, info.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise CkavgError("unsupported", f"{info.name!r} is {info.dtype}, which this torch lacks")
    return dtype


class Loader:
    """The constructor raises unless all tensors fit, or some do and `is_partial` is set."""

    def __init__(self, module: Any, tensors: list[TensorInfo], is_partial: bool) -> None:
        self._module = module
        state = module.state_dict(keep_vars=True)
        self._own: Tensors = {name: t for name, t in state.items() if torch.is_tensor(t)}
        shapes = {t.name: torch.empty(t.shape, dtype=_dtype_of(t), device="meta") for t in tensors}
        self.fit = best_fit(module, shapes, self._own)
        if not self.fit.is_exact() and not (is_partial and self.fit.filled):
            advice = ". strict=False loads the tensors that match" if self.fit.filled else ""
            message = f"the model and the average differ. {self.fit.describe()}{advice}"
            raise CkavgError("mismatch", message)
        if empty := [name for name in self.fit.filled if self._own[name].is_meta]:
            raise CkavgError("usage", f"{empty[0]!r} is on the meta device, so it holds no values")

        self._fitting = set(self.fit.filled)
        self._names_of = defaultdict(list)
        for info in tensors:
            self._names_of[info.tied_to or info.name].append(info.name)
        self._step_of = {source: step for step in self.fit.steps for source in step.sources}
        self._waiting: dict[int, Tensors] = defaultdict(dict)  # By the id of their step.
        self._staged: dict[int, tuple[str, torch.Tensor]] = {}  # By the id of the model's tensor.

    def receive(self, info: TensorInfo, read_into: Callable[[memoryview], None]) -> None:
        """Stages a tensor whose bytes `read_into` supplies."""
        # A mapping goes back to the system as soon as it is freed, which malloc's memory may not.
        is_large = info.bytes >= _MAPPED_BYTES
        memory = mmap.mmap(-1, info.bytes, mmap.MAP_PRIVATE) if is_large else bytearray(info.bytes)
        data = memoryview(memory)
        read_into(data)
        self.adopt(info, data)

    def adopt(self, info: TensorInfo, data: memoryview) -> None:
        """Stages a tensor from bytes that the loader may overwrite."""
        dtype = _dtype_of(info)
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        tensor = flat.reshape(info.shape)
        for name in self._names_of[info.name]:
            if step := self._step_of.get(name):
                self._run_when_ready(step, name, tensor)

    def _run_when_ready(self, step: Step, source: str, tensor: torch.Tensor) -> None:
        self._waiting[id(step)][source] = tensor
        if len(self._waiting[id(step)]) == len(step.sources):
            for name, made in step.convert(self._waiting.pop(id(step))).items():
                if name in self._fitting:
                    self._stage(name, made)

    def _stage(self, name: str, tensor: torch.Tensor) -> None:
        own: Any = self._own[name]
        tensor = tensor.to(own.dtype)
        if _is_sharded(own):
            from torch.distributed.tensor import distribute_tensor

            sharded = distribute_tensor(tensor, own.device_mesh, own.placements, src_data_rank=None)
            tensor = sharded.to_local().to("cpu", copy=True)
        other, earlier = self._staged.setdefault(id(own), (name, tensor))
        if earlier is not tensor and not _have_same_bits(earlier, tensor):
            raise CkavgError(
                "mismatch",
                f"{other!r} and {name!r} are tied in the model, but differ in the average",
            )

    def check_config_of(self, donor: str) -> None:
        """Raises a mismatch if the model would compute something else from the same tensors."""
        if (config := self.fit.translation.adapter_config) is not None:
            from ckavg._models.peft_names import check_scale

            check_scale(config, donor)

    def commit(self) -> None:
        """Changes the model.

        Each tensor trades places with its staged values, so the old values can be put back with no
        further memory. load_state_dict then finds nothing left to copy, but runs the model's hooks.
        """
        # Names that are tied only in the average share staged values, which a swap overwrites.
        staged, seen = [], set()
        for name, values in self._staged.values():
            is_shared = values.data_ptr() in seen
            seen.add(values.data_ptr())
            staged.append((_local(self._own[name]), values.clone() if is_shared else values))
        swapped = []
        try:
            with torch.inference_mode():  # Only this mode may write to every kind of tensor.
                for own, values in staged:
                    _swap(own, values)
                    swapped.append((own, values))
            state = {name: self._own[name] for name in self.fit.filled}
            self._module.load_state_dict(state, strict=False)
        except BaseException:
            with torch.inference_mode():
                for own, old in reversed(swapped):
                    own.copy_(old)
            raise


def _have_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8)))


@contextmanager
def agreement_of_ranks(module: Any) -> Iterator[list[Any]]:
    """Raises on every rank of a sharded model unless all ranks succeed, and with the same inputs.

    The block adds its inputs to the list that it is given. Each rank chooses from the run by
    itself, so a checkpoint that appears meanwhile could give the ranks shards of two averages.
    """
    chosen: list[Any] = []
    meshes = (tensor.device_mesh for tensor in module.parameters() if _is_sharded(tensor))
    mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)

    def gather(outcome: Any) -> list[Any]:
        outcomes = [outcome]
        for group in mesh.get_all_groups() if mesh else []:
            lists: list[Any] = [None] * group.size()
            torch.distributed.all_gather_object(lists, outcomes, group)
            outcomes = [item for some in lists for item in some]
        return outcomes

    try:
        yield chosen
    except Exception as error:
        gather(str(error))
        raise
    for outcome in gather(chosen):
        if isinstance(outcome, str):
            raise CkavgError("io", f"another rank could not load the average: {outcome}")
        if outcome != chosen:
            raise CkavgError("selection", "the ranks chose different checkpoints. Name each one")
