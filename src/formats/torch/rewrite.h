#pragma once

#include <span>

#include "formats/torch/archive.h"
#include "formats/torch/catalog.h"
#include "model/checkpoint.h"

namespace ckavg::pytorch {

/// Lays out the donor with `changes` made to its `entries`, which `routes` lead to.
///
/// An averaged tensor reuses its storage if it fills it, keeps its dtype, and is all that still
/// needs it. Otherwise it gets one of its own, shared with the names tied to it in every input, and
/// the old one is copied if something refers to it. If every storage is reused and nothing is
/// dropped, the pickle's bytes are copied as they are.
OutputFile rewrite(const Archive& donor, std::span<const Entry> entries, const Routes& routes,
                   const Changes& changes);

}  // namespace ckavg::pytorch
