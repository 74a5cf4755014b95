#pragma once

#include <memory>
#include <optional>

#include "store/store.h"

namespace ckavg {

/// Returns the store for local paths, including mounted network filesystems.
Store& local_store();

std::optional<Location> local_working_folder();

/// Creates a hidden local folder for files that another program reads. The folder is on the disk
/// where `near` will be written, or in the temporary folder if `near` is a URL. It is removed when
/// the last copy of the pointer is destroyed.
std::shared_ptr<const Location> make_scratch_folder(const Location& near);

}  // namespace ckavg
