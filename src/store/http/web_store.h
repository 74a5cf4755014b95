#pragma once

#include "store/store.h"

namespace ckavg::http {

/// Returns the store for https:// and http://. The store has files but no folders, since a web
/// server has no listings.
Store& web_store();

/// Returns the alias that hides a URL's query or password. See `without_secrets` in store/store.h.
Location alias_of(const std::string& url);

}  // namespace ckavg::http
