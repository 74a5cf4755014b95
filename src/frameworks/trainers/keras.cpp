// Keras stores neither the epoch nor a score. ModelCheckpoint puts them in the name, by the user's
// template. Its manual has "{epoch:02d}-{val_loss:.2f}.keras", which does not say what they are.

#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_keras(const Evidence& evidence) {
  return evidence.format == "keras" ||
         (evidence.format == "hdf5" && evidence.name.ends_with(".weights.h5"));
}

}  // namespace

extern const Profile kKeras = {.name = "keras", .recognises = is_keras};

}  // namespace ckavg
