#pragma once

#include <memory>

#include "store/gcs/client.h"
#include "store/object/upload.h"

namespace ckavg::gcs {

/// Starts an upload, which composes the object from separately uploaded pieces. An object that is
/// held in memory takes one request instead.
std::unique_ptr<objects::Upload> start_upload(Client& client, objects::NewObject object,
                                              objects::Outbox& outbox);

}  // namespace ckavg::gcs
