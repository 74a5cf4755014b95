#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string_view>

#include "ckavg/error.h"

namespace ckavg {

/// Throws an Error. Callers must pass any text from a user or a file through `quote`.
template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> format,
                       const Args&... args) {
  throw Error(kind, fmt::format(format, args...));
}

/// Throws "cannot <action> '<path>': <the system's reason>".
[[noreturn]] void fail_system(std::string_view action, std::string_view path, int error_number);

/// Throws `error` again with `path` in front of the message, unless the message already has the
/// path.
[[noreturn]] void rethrow_in_file(const Error& error, std::string_view path);

/// Returns `parse()`, and prefixes any Error that it throws with `path`. Parsers see only bytes,
/// and so cannot name the file themselves.
template <typename Parse>
auto in_file(std::string_view path, const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    rethrow_in_file(error, path);
  }
}

/// Whether `error` is an interrupt or a transient failure of a store. Code that turns an error into
/// a conclusion about a file, such as "not a checkpoint", must rethrow these errors.
bool is_no_fault_of_the_file(const Error& error);

/// Whether `error` is an interrupt or any I/O error, as opposed to an error in a file's contents.
bool is_failure_to_read(const Error& error);

/// Arithmetic on sizes that were read from a file. Throws a `corrupt` Error if the result exceeds
/// INT64_MAX.
uint64_t checked_add(uint64_t a, uint64_t b);
uint64_t checked_multiply(uint64_t a, uint64_t b);

}  // namespace ckavg
