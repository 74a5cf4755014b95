#include "engine/findings.h"

#include <fmt/format.h>

#include "base/text.h"

namespace ckavg {

void Findings::add(Kind kind, const Value& tensor, const std::string& input) {
  if (tensor.allows_nan) return;
  const std::scoped_lock lock(mutex_);
  tensors_[{kind, input}].insert(tensor.name);
}

Diagnostics Findings::diagnostics() const {
  Diagnostics found;
  for (const auto& [finding, tensors] : tensors_) {
    const auto& [kind, input] = finding;
    const std::string names = quote_some({tensors.begin(), tensors.end()});
    switch (kind) {
      case Kind::not_a_number:
        found.add(Code::nan, "{} has NaN in {}, and so has the average", quote(input), names);
        break;
      case Kind::partly_infinite:
        found.add(
            Code::infinite,
            "the inputs are infinite in different places in {}, so the average is not finite there",
            names);
        break;
      case Kind::not_finite:
        found.add(Code::infinite,
                  "the merge is not finite in {}. An input may be infinite there, or have NaN "
                  "elsewhere in the tensor, or DoRA may divide by a norm of 0",
                  names);
        break;
      case Kind::negative:
        found.add(
            Code::negative_variance,
            "the variance {} is negative in the average, so the model will give NaN. Keep the "
            "donor's statistics with --exclude, or compute them again",
            names);
        break;
      case Kind::clamped:
        found.add(Code::clamped,
                  "values of {} are beyond the range of the output's dtype, and were clamped",
                  names);
        break;
    }
  }
  return found;
}

}  // namespace ckavg
