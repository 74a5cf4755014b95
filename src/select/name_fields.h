// Splits one checkpoint's name into words and numbers, and assigns each number a role from the
// adjacent word.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// A number in a name that is not a score.
struct Field {
  enum class Role : uint8_t {
    epoch,
    step,
    time,      ///< Part of a date or a time of day.
    count,     ///< Grows with training, but the name does not say what it counts.
    identity,  ///< A fold, a seed or a version: another value is another series.
    rank,      ///< Like `identity`, but numbers one process's shard of a model.
    setting,   ///< Such as a learning rate, which may tell series apart or follow a schedule.
    unknown,
    ignored,
  };

  Role role = Role::unknown;
  std::string label;  ///< The preceding word, unless that is a generic word such as "model".
  double value = 0;
  bool is_whole = true;
  bool is_attached = false;  ///< True if no separator follows the label, as in "resnet50".
};

struct NameFields {
  /// Equal for names that differ only in their numbers, their scores and words such as "best".
  std::string shape;
  std::vector<Field> fields;
  std::map<std::string, double> scores;
  std::set<std::string> words;  ///< The words that could distinguish one series from another.
  std::string suffix;           ///< Such as ".pth.tar".

  /// The metrics whose score follows the label directly ("reward0.5"), and those whose score
  /// follows one dash ("reward-0.5"). If a run has both forms, the dash is a minus sign.
  std::set<std::string> attached_scores;
  std::set<std::string> dashed_scores;

  bool has_marker_word = false;  ///< The name has a word such as "best", "last" or "final".
  bool says_best = false;
  bool says_average = false;
  bool says_temporary = false;
};

NameFields split_name(std::string_view name);

}  // namespace ckavg
