// What the name of a metric says of it.
#pragma once

#include <optional>
#include <string_view>

#include "ckavg/options.h"

namespace ckavg {

/// "val_loss" is minimised, and "bleu" and "neg_log_loss" are maximised. Empty if the name says
/// nothing, or both, as "loss_reduction" does.
std::optional<Direction> direction_by_name(std::string_view metric);

/// Whether a word in lower case names a metric, as "acc" and "score" do.
bool is_metric_word(std::string_view word);

/// Whether a word in lower case can stand before a metric's own, as "val" does in "val_acc".
bool qualifies_metric(std::string_view word);

}  // namespace ckavg
