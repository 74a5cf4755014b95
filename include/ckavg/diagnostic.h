#pragma once

#include <string>

namespace ckavg {

enum class Severity {
  warning,  ///< The result may not be what you meant.
  note,     ///< The message only explains the result.
};

/// A warning or a note. docs/diagnostics.md lists the codes, each with its remedy.
struct Diagnostic {
  std::string code;  ///< Such as "no-effect". Codes are stable from release to release.
  Severity severity = Severity::warning;
  std::string message;  ///< For people to read. The wording may change between releases.

  bool operator==(const Diagnostic&) const = default;
};

}  // namespace ckavg
