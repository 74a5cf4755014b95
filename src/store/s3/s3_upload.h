#pragma once

#include <memory>

#include "store/object/upload.h"
#include "store/s3/client.h"

namespace ckavg::s3 {

/// Starts a multipart upload. An object that is held in memory takes one PUT instead.
std::unique_ptr<objects::Upload> start_upload(Client& client, objects::NewObject object,
                                              objects::Outbox& outbox);

}  // namespace ckavg::s3
