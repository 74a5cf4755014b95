// NeMo trains with Lightning, so Lightning's profile covers NeMo's .ckpt files. This profile covers
// NeMo 2's folders and the .nemo archives. An archive has a step or a score only in its name.

#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_nemo(const Evidence& evidence) {
  return evidence.format == "nemo" || evidence.format == "nemo-folder";
}

}  // namespace

extern const Profile kNemo = {.name = "nemo", .recognises = is_nemo};

}  // namespace ckavg
