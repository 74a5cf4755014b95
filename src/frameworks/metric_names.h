// What the name of a metric says of it.
#pragma once

#include <optional>
#include <string_view>

#include "ckavg/options.h"

namespace ckavg {

/// "val_loss" is minimised, and "bleu" and "neg_log_loss" are maximised. Empty if the name says
/// nothing, or both, as "loss_reduction" does.
std::optional<Direction> direction_by_name(std::string_view metric);

/// Whether some word of a name is a metric's, as in "val/top1" or "dice_score".
bool names_metric(std::string_view name);

/// Whether a name stands for the record so far, as "best_loss" and "max_accuracy" do. That is
/// seldom the checkpoint's own score.
bool names_record(std::string_view name);

/// Whether a metric's name says that it is measured on held-out data, or on the training data. A
/// bare "loss" counts as the training's.
bool is_held_out_metric(std::string_view metric);
bool is_training_metric(std::string_view metric);

/// Whether two names are spellings of one metric, as "val_loss", "Loss/valid" and
/// "validation/epoch_loss" are.
bool are_one_metric(std::string_view a, std::string_view b);

/// How well a logged name fits the name that a user gave, where 0 is best. Empty if it does not
/// fit. For "loss", the order is "loss", "Loss", "val_loss", "test_loss", "train_loss",
/// "run_a/loss".
std::optional<int> closeness_of_metric(std::string_view wanted, std::string_view logged);

/// Whether a word in lower case names a metric, as "acc" and "score" do.
bool is_metric_word(std::string_view word);

/// Whether a word in lower case can stand before a metric's own, as "val" does in "val_acc".
bool qualifies_metric(std::string_view word);

}  // namespace ckavg
