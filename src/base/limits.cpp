#include "base/limits.h"

#include "base/fail.h"

namespace ckavg {

void Limit::refuse() const {
  fail(ErrorKind::unsupported,
       "it passes the limit of {}. Real checkpoints stay far below that, so it may be damaged",
       wording);
}

}  // namespace ckavg
