#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "base/diagnostics.h"
#include "model/value.h"

namespace ckavg {

/// Collects the problems that threads find in tensor values, such as NaN, and groups the problems
/// into a few warnings in a fixed order. Several threads may call `add` at once.
class Findings {
 public:
  enum class Kind : uint8_t { not_a_number, partly_infinite, not_finite, clamped, negative };

  /// Records a problem in `tensor`. `input` names the file that caused the problem, if known.
  void add(Kind kind, const Value& tensor, const std::string& input = {});

  [[nodiscard]] Diagnostics diagnostics() const;

 private:
  std::mutex mutex_;
  std::map<std::pair<Kind, std::string>, std::set<std::string>> tensors_;
};

}  // namespace ckavg
