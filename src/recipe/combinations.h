// An output must mean what its options say, or ckavg must say otherwise. So each pair of options
// works together, is refused by name, or gives a warning that one of the two has no effect.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/diagnostics.h"

namespace ckavg {

/// Options' names as messages spell them. Most are flags. Some are a flag with a certain value,
/// such as "--lora exact", and some describe the context, such as "a ring".
using OptionNames = std::vector<std::string_view>;

/// An exception to the assumption that an option works together with every other.
struct CombinationRule {
  enum class Kind : uint8_t {
    refuses,     ///< It is a usage error to give the option with any of `others`.
    needs,       ///< It is a usage error to give the option without one of `others`.
    ignored_by,  ///< The option has no effect beside any of `others`, which gives a warning.
  };

  Kind kind;
  OptionNames others;
  std::string_view explanation;  ///< A sentence that gives the reason or the remedy. May be empty.
};

struct OptionDeclaration {
  std::string_view name;
  std::vector<CombinationRule> rules;
};

/// Returns one declaration for every name that may be passed to `check_combinations`.
std::span<const OptionDeclaration> option_declarations();

/// Applies the declarations of the `given` options. Throws for the first pair that is refused, and
/// otherwise returns the warnings.
Diagnostics check_combinations(const OptionNames& given);

}  // namespace ckavg
