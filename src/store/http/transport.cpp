#include "store/http/transport.h"

#include <dlfcn.h>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::http {
namespace {

// Loads the transport module from the program's run-time search path, which CMake sets for every
// target that links ckavg.
const Transport& load() {
  void* module = ::dlopen("libckavg_transport.so", RTLD_NOW | RTLD_LOCAL);
  const void* table = module != nullptr ? ::dlsym(module, kTransportSymbol) : nullptr;
  if (table == nullptr) {
    fail(ErrorKind::unsupported,
         "URLs need ckavg's transport, which cannot be loaded: {}. Was ckavg built without "
         "libcurl, or copied without its lib/ckavg folder?",
         printable(::dlerror()));
  }
  return *static_cast<const Transport*>(table);
}

}  // namespace

const Transport& transport() {
  static const Transport& loaded = load();
  return loaded;
}

}  // namespace ckavg::http
