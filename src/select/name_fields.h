// Splits one name into words and numbers, and gives each number a role by the word next to it.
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
    count,     ///< It grows with training, but nothing says what it counts.
    identity,  ///< A fold, a seed or a version: another value is another series.
    rank,      ///< The same, for one process's share of a model.
    setting,   ///< Such as a learning rate, which may tell series apart or follow a schedule.
    unknown,
    ignored,
  };

  Role role = Role::unknown;
  std::string label;  ///< The word before it, unless that is one such as "model" that says nothing.
  double value = 0;
  bool is_whole = true;
  bool is_attached = false;  ///< Nothing parts it from its label, as in "resnet50".
};

struct NameFields {
  /// Equal for names that differ only in their numbers, their scores and words such as "best".
  std::string shape;
  std::vector<Field> fields;
  std::map<std::string, double> scores;
  std::set<std::string> words;  ///< Those that could tell one series from another.
  std::string suffix;           ///< Such as ".pth.tar".

  /// Scores that follow their metric directly, or after one dash. In a run that has "reward0.5",
  /// the dash of "reward-0.5" is a minus sign.
  std::set<std::string> attached_scores;
  std::set<std::string> dashed_scores;

  bool is_singled_out = false;  ///< By "best", "last", "final" or the like.
  bool says_best = false;
  bool says_average = false;
  bool says_temporary = false;
};

NameFields split_name(std::string_view name);

}  // namespace ckavg
