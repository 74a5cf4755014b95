#pragma once

#include <filesystem>
#include <memory>

#include "store/store.h"

namespace ckavg::local {

/// Starts a draft, which is built in a hidden staging folder until it is committed. Creates the
/// destination's parent folders if need be.
std::unique_ptr<Draft> begin_draft(const std::filesystem::path& destination, Form form,
                                   bool durable);

}  // namespace ckavg::local
