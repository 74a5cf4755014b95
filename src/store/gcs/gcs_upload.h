#pragma once

#include <memory>

#include "store/gcs/client.h"
#include "store/object/upload.h"

namespace ckavg::gcs {

/// Pieces that are composed, or one request for an object that is held in memory.
std::unique_ptr<objects::Upload> start_upload(Client& client, objects::NewObject object,
                                              objects::Outbox& outbox);

}  // namespace ckavg::gcs
