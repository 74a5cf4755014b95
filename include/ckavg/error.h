#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace ckavg {

/// The category of an Error.
enum class ErrorKind {
  usage,        ///< The options are wrong, whatever the files hold.
  io,           ///< A file could not be read, written or replaced.
  corrupt,      ///< An input is damaged, incomplete or not a checkpoint.
  unsupported,  ///< An input is valid, but ckavg cannot do what was asked with that input.
  mismatch,     ///< The inputs do not hold the same model.
  selection,    ///< The checkpoints or weights that were asked for are not there.
  command,      ///< A command or scorer that the user supplied failed.
  interrupted,  ///< `RunOptions::should_stop` returned true.
  strict,       ///< There was a warning, and `RunOptions::strict` is set.
};

/// Returns the name used in the "kind" field of a JSON error, such as "corrupt".
std::string_view to_string(ErrorKind kind);

/// Why a file could not be read or written, where that is known.
enum class Cause {
  other,      ///< The cause is unknown, or none of those below.
  missing,    ///< The file does not exist.
  denied,     ///< Access was refused.
  transient,  ///< A server or the network failed on every retry. A later call may succeed.
};

/// Returns the name used in the "cause" field of a JSON error, such as "missing".
std::string_view to_string(Cause cause);

/// The only exception type that ckavg throws on purpose. `what()` is fit to show to a user.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, Cause cause = Cause::other)
      : std::runtime_error(message), kind_(kind), cause_(cause) {}

  [[nodiscard]] ErrorKind kind() const noexcept { return kind_; }
  [[nodiscard]] Cause cause() const noexcept { return cause_; }

 private:
  ErrorKind kind_;
  Cause cause_;
};

}  // namespace ckavg
