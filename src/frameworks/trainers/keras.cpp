// Keras stores neither the epoch nor a score. ModelCheckpoint puts them in the name, by the user's
// template. Keras's manual suggests "{epoch:02d}-{val_loss:.2f}.keras", which labels neither
// number.

#include "base/text.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_keras(const Evidence& evidence) {
  return evidence.format == "keras" ||
         (evidence.format == "hdf5" && evidence.name.ends_with(".weights.h5"));
}

// A name's {epoch} counts from 1. CSVLogger's "epoch" counts from 0, and so does the step of the
// TensorBoard callback's "epoch_loss" and the like.
std::optional<int64_t> keras_row(const LogColumn& column, const Name& name,
                                 const Facts& /*facts*/) {
  const bool is_own = column.is_event_file ? contains(column.metric, "epoch_")
                                           : column.is_table && !column.has_steps;
  const std::optional<int64_t> epoch = name.epoch ? name.epoch : name.count;
  return is_own && epoch > 0 ? std::optional(*epoch - 1) : std::nullopt;
}

}  // namespace

extern const Profile kKeras = {.name = "keras", .recognises = is_keras, .row_in_log = keras_row};

}  // namespace ckavg
