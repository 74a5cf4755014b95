#pragma once

#include <functional>
#include <memory>

#include "store/s3/objects.h"

namespace ckavg::s3 {

/// `place_of` finds the files that are adopted, and `changed` is called after each commit.
std::unique_ptr<Draft> begin_draft(Place destination, Form form,
                                   std::function<Place(const Location&)> place_of,
                                   std::function<void()> changed);

}  // namespace ckavg::s3
