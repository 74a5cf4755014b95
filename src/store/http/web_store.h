#pragma once

#include "store/store.h"

namespace ckavg::http {

/// Serves https:// and http://. It has only files, since a web server gives no listings.
Store& web_store();

/// See `without_secrets`.
Location alias_of(const std::string& url);

}  // namespace ckavg::http
