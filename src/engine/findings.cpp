#include "engine/findings.h"

#include <fmt/core.h>

#include "base/text.h"
#include "model/weight_keys.h"

namespace ckavg {

void Findings::add(Kind kind, const std::string& tensor, const std::string& input) {
  if (is_placeholder(tensor)) return;
  const std::scoped_lock lock(mutex_);
  tensors_[{kind, input}].insert(tensor);
}

std::vector<std::string> Findings::warnings() const {
  std::vector<std::string> lines;
  for (const auto& [finding, tensors] : tensors_) {
    const std::string names = quote_some({tensors.begin(), tensors.end()});
    switch (finding.first) {
      case Kind::not_a_number:
        lines.push_back(
            fmt::format("{} has NaN in {}, and so has the average", quote(finding.second), names));
        break;
      case Kind::partly_infinite:
        lines.push_back(fmt::format(
            "the inputs are infinite in different places in {}, so the average is not finite there",
            names));
        break;
      case Kind::clamped:
        lines.push_back(fmt::format(
            "values of {} are beyond the range of the output's dtype, and were clamped", names));
        break;
    }
  }
  return lines;
}

}  // namespace ckavg
