// What a checkpoint's name says of it.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ckavg {

struct Name {
  enum class Kind : uint8_t {
    unknown,
    guessed,   ///< It has a number, but is in no framework's scheme.
    numbered,  ///< One of a framework's series.
    copy,      ///< "last" or "best", which usually repeats a numbered one.
    average,   ///< Another tool's output.
    other,     ///< A framework's own file that is not one of its series.
  };

  static constexpr int64_t kEndOfEpoch = std::numeric_limits<int64_t>::max();

  Kind kind = Kind::unknown;
  std::string series;  ///< The same for the names that one trainer gives its checkpoints.
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  int64_t offset = kEndOfEpoch;  ///< Within the epoch.
  std::map<std::string, double> metrics;
};

/// `name` is a file's or a folder's, without its folder.
Name parse_name(std::string_view name);

}  // namespace ckavg
