// Classifies and matches metrics by their names.
#pragma once

#include <optional>
#include <string_view>

#include "ckavg/options.h"

namespace ckavg {

/// Returns the direction that a name implies: "val_loss" is minimised, and "bleu" and
/// "neg_log_loss" are maximised. Empty if the name implies neither direction or both, as
/// "loss_reduction" does.
std::optional<Direction> direction_by_name(std::string_view metric);

/// Whether some word of `name` names a metric, as in "val/top1" or "dice_score".
bool names_metric(std::string_view name);

/// Whether `name` stands for the best value so far, as "best_loss" and "max_accuracy" do. Such a
/// value is seldom the checkpoint's own score.
bool names_best_so_far(std::string_view name);

/// Whether a metric's name says that it is measured on held-out data, or on the training data. A
/// bare "loss" counts as a training metric.
bool is_held_out_metric(std::string_view metric);
bool is_training_metric(std::string_view metric);

/// Whether two names are spellings of one metric, as "val_loss", "Loss/valid" and
/// "validation/epoch_loss" are.
bool are_one_metric(std::string_view a, std::string_view b);

/// Returns how closely a logged name matches the name that the user gave, where 0 is best. Empty if
/// they do not match. For "loss", the order is "loss", "Loss", "val_loss", "test_loss",
/// "train_loss", "run_a/loss".
std::optional<int> closeness_of_metric(std::string_view wanted, std::string_view logged);

/// Whether a word in lower case names a metric, as "acc" and "score" do.
bool is_metric_word(std::string_view word);

/// Whether a word in lower case can be a prefix of a metric's name, as "val" is in "val_acc".
bool qualifies_metric(std::string_view word);

}  // namespace ckavg
