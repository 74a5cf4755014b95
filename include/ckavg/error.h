#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace ckavg {

enum class ErrorKind {
  usage,        ///< The options are wrong, whatever the files hold.
  io,           ///< A file could not be read, written or replaced.
  corrupt,      ///< An input is damaged, incomplete or not a checkpoint.
  unsupported,  ///< An input is sound, but ckavg cannot do this with it.
  mismatch,     ///< The inputs do not hold the same model.
  selection,    ///< The checkpoints or weights that were asked for are not there.
  command,      ///< A command of the user's failed.
  interrupted,  ///< The caller asked to stop.
  strict,       ///< There was a warning, and the caller asked that none be let pass.
};

/// The name that stands in the "kind" field of a JSON error.
std::string_view to_string(ErrorKind kind);

/// Why a file could not be read or written, where that is known.
enum class Cause {
  other,
  missing,
  denied,
  transient,  ///< A server or the network failed again and again. It may work later.
};

/// The name that stands in the "cause" field of a JSON error.
std::string_view to_string(Cause cause);

/// The one exception that ckavg throws on purpose. Its message is fit to show to a user.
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
