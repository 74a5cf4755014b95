// The result of parsing a checkpoint's name: its series, its position in training, and any scores.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace ckavg {

struct Name {
  enum class Kind : uint8_t {
    numbered,    ///< The name says how far training had got, as in "epoch_3.pt".
    unnumbered,  ///< Such as "last.pt". Only the file's content can place it in the run.
    average,     ///< Another tool's output.
    temporary,   ///< A save that has yet to be given its proper name.
    ordinary,    ///< A framework's own file that is not one of its checkpoints.
  };

  static constexpr int64_t kEndOfEpoch = std::numeric_limits<int64_t>::max();

  Kind kind = Kind::unnumbered;

  // Checkpoints belong to one series if the next three fields are equal. For
  // "gpt2_fold1_best_step30.pt" the fields are {"gpt", "gpt=2"}, {"fold=1"} and ".pt". Words that
  // any series might use, such as "best", are left out.
  std::set<std::string> words;
  std::set<std::string> identity;
  std::string suffix;

  /// The naming scheme. A series can have several, such as one by epoch and one by step. Names of
  /// the same scheme sort by `order`.
  std::string scheme;
  std::vector<double> order;
  std::string doubt;  ///< Why `order` may not be the order of training. Usually empty.

  std::optional<int64_t> step;  ///< Counted from the start of training.
  std::optional<int64_t> epoch;
  int64_t offset = kEndOfEpoch;  ///< The position within the epoch.
  /// An increasing number whose unit the name does not state, as in "model_500.pt".
  std::optional<int64_t> count;
  std::map<std::string, double> metrics;

  /// The name's only unlabelled fraction, as in "03-0.25.h5".
  std::optional<double> unlabelled_score;

  /// The fractions whose labels are not known metrics, by label, as in "rew_12.5".
  std::map<std::string, double> other_fractions;

  bool says_best = false;
  /// The name has a rank's number, so the file may be one shard of a model.
  bool has_rank = false;
};

}  // namespace ckavg
