// What a checkpoint's name says of it.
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
    numbered,    ///< It says how far training was, as "epoch_3.pt" does.
    unnumbered,  ///< Such as "last.pt". Only its content can place it in the run.
    average,     ///< Another tool's output.
    temporary,   ///< A save that has yet to be given its proper name.
    ordinary,    ///< A framework's own file that is not one of its checkpoints.
  };

  static constexpr int64_t kEndOfEpoch = std::numeric_limits<int64_t>::max();

  Kind kind = Kind::unnumbered;

  // Checkpoints are of one series if these three are equal. For "gpt2_fold1_best_step30.pt" they
  // are {"gpt", "gpt=2"}, {"fold=1"} and ".pt". Words that any series might use are left out.
  std::set<std::string> words;
  std::set<std::string> identity;
  std::string suffix;

  /// A series can have several schemes, such as one by epoch and one by step. Within one, names
  /// sort by `order`.
  std::string scheme;
  std::vector<double> order;
  std::string doubt;  ///< Why `order` may not be the order of training. Usually empty.

  std::optional<int64_t> step;  ///< Counted from the start of training.
  std::optional<int64_t> epoch;
  int64_t offset = kEndOfEpoch;  ///< Within the epoch.
  std::optional<int64_t>
      count;  ///< A number that grows, of which the name does not say what it is.
  std::map<std::string, double> metrics;

  /// The one fraction in the name, if no word says what it is, as in "03-0.25.h5".
  std::optional<double> unlabelled_score;

  /// The fractions that follow a word which is not known as a metric's, as in "rew_12.5".
  std::map<std::string, double> other_fractions;

  bool says_best = false;
  bool has_rank = false;  ///< It is numbered as one process's share of a model is.
};

}  // namespace ckavg
