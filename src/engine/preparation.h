// What the engine finds out about a layout's inputs before it reads their weights.
#pragma once

#include <span>

#include "model/layout.h"

namespace ckavg {

/// Opens the lazily opened input files that `files` read.
void open_lazy_inputs(std::span<const OutputFile* const> files);

/// Returns whether some input tensor stores `elements` with a different axis outermost, as a
/// transposed tensor does. Each chunk then needs small reads from all over that tensor.
bool has_transposed_source(const Elements& elements);

/// Has each remote tensor that `elements` reads transposed keep its download in `cache`. Every
/// chunk of the output needs bytes from all over such a tensor, and would otherwise download all of
/// it.
void cache_transposed_sources(const Elements& elements, DownloadCache& cache);

}  // namespace ckavg
