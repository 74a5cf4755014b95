#pragma once

#include <string>

namespace ckavg {

enum class Severity {
  warning,  ///< The result may not be what you meant.
  note,     ///< It only explains the result.
};

/// Something that ckavg noticed. docs/diagnostics.md lists the codes, each with its remedy.
struct Diagnostic {
  std::string code;  ///< It stays the same from release to release. The message may not.
  Severity severity = Severity::warning;
  std::string message;

  bool operator==(const Diagnostic&) const = default;
};

}  // namespace ckavg
