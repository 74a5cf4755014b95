// NeMo trains with Lightning, whose profile knows those checkpoints. This one is for the .nemo
// archives, which have neither a step nor a score but in their names, and for NeMo 2's folders.

#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_nemo(const Evidence& evidence) {
  return evidence.format == "nemo" || evidence.format == "nemo-folder";
}

}  // namespace

extern const Profile kNemo = {.name = "nemo", .recognises = is_nemo};

}  // namespace ckavg
