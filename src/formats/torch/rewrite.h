#pragma once

#include <span>

#include "formats/torch/archive.h"
#include "formats/torch/catalog.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

/// Lays out a copy of the torch.save file `donor`, with `changes` applied to its `entries`.
/// `routes` says where each entry is in the pickle.
///
/// An averaged tensor reuses its old storage if the tensor fills the storage, keeps its dtype, and
/// is the storage's only remaining user. Otherwise the tensor gets a new storage, shared with the
/// names that are tied to the tensor in every input. The old storage is then copied only if
/// something still refers to it. If every storage is reused and nothing is dropped, the pickle's
/// bytes are copied unchanged.
OutputFile rewrite(const Archive& donor, std::span<const Entry> entries, const Routes& routes,
                   const Changes& changes);

}  // namespace ckavg::pytorch
