#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>

#include "base/diagnostics.h"
#include "model/value.h"

namespace ckavg {

/// What the threads notice in the values, gathered into a few warnings in a fixed order.
class Findings {
 public:
  enum class Kind : uint8_t { not_a_number, partly_infinite, not_finite, clamped, negative };

  /// `input` names the file, where one is to blame.
  void add(Kind kind, const Value& tensor, const std::string& input = {});

  [[nodiscard]] Diagnostics diagnostics() const;

 private:
  std::mutex mutex_;
  std::map<std::pair<Kind, std::string>, std::set<std::string>> tensors_;
};

}  // namespace ckavg
