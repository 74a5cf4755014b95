#pragma once

#include <memory>
#include <optional>

#include "store/store.h"

namespace ckavg {

/// The machine's own filesystems, and those that it mounts.
Store& local_store();

std::optional<Location> local_working_folder();

/// A hidden local folder on the disk that `near` is to be written to, for files that another
/// program reads. It is removed with the last copy of the pointer.
std::shared_ptr<const Location> make_scratch_folder(const Location& near);

}  // namespace ckavg
