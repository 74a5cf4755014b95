#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string_view>

#include "ckavg/error.h"

namespace ckavg {

/// Throws an Error. Text that comes from a user or a file goes through `quote` first.
template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<const Args&...> format,
                       const Args&... args) {
  throw Error(kind, fmt::format(format, args...));
}

/// Throws "cannot <action> '<path>': <the system's reason>".
[[noreturn]] void fail_system(std::string_view action, std::string_view path, int error_number);

[[noreturn]] void rethrow_in_file(const Error& error, std::string_view path);

/// Parsers see bytes and not names, so this puts the file's name in front of their errors.
template <typename Parse>
auto in_file(std::string_view path, const Parse& parse) {
  try {
    return parse();
  } catch (const Error& error) {
    rethrow_in_file(error, path);
  }
}

/// Whether the user asked to stop, or a store cannot be reached. Code that
/// takes a failure for a finding about a file, such as "it is no checkpoint", lets these through.
bool is_no_fault_of_the_file(const Error& error);

/// The same, or any other failure to get at a file's bytes.
bool is_failure_to_read(const Error& error);

/// Arithmetic on sizes that a file states. Overflow means that the file is damaged.
uint64_t checked_add(uint64_t a, uint64_t b);
uint64_t checked_multiply(uint64_t a, uint64_t b);

}  // namespace ckavg
