#include "base/fail.h"

#include <cerrno>
#include <limits>
#include <system_error>

#include "base/text.h"

namespace ckavg {
namespace {

// File offsets are signed, so no size may pass this.
constexpr uint64_t kLargestSize = std::numeric_limits<int64_t>::max();

}  // namespace

std::string_view to_string(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::usage: return "usage";
    case ErrorKind::io: return "io";
    case ErrorKind::corrupt: return "corrupt";
    case ErrorKind::unsupported: return "unsupported";
    case ErrorKind::mismatch: return "mismatch";
    case ErrorKind::selection: return "selection";
    case ErrorKind::command: return "command";
    case ErrorKind::interrupted: return "interrupted";
    case ErrorKind::strict: return "strict";
  }
  return "unknown";
}

std::string_view to_string(Cause cause) {
  switch (cause) {
    case Cause::other: return "other";
    case Cause::missing: return "missing";
    case Cause::denied: return "denied";
    case Cause::transient: return "transient";
  }
  return "other";
}

void fail_system(std::string_view action, std::string_view path, int error_number) {
  Cause cause = error_number == ENOENT ? Cause::missing : Cause::other;
  if (error_number == EACCES || error_number == EPERM) cause = Cause::denied;
  const std::string reason = std::generic_category().message(error_number);
  throw Error(ErrorKind::io, fmt::format("cannot {} {}: {}", action, quote(path), reason), cause);
}

void rethrow_in_file(const Error& error, std::string_view path) {
  const std::string name = quote(path);
  if (std::string_view(error.what()).find(name) != std::string_view::npos) throw Error(error);
  throw Error(error.kind(), fmt::format("{}: {}", name, error.what()), error.cause());
}

bool is_no_fault_of_the_file(const Error& error) {
  return error.kind() == ErrorKind::interrupted || error.cause() == Cause::transient;
}

bool is_failure_to_read(const Error& error) {
  return error.kind() == ErrorKind::io || error.kind() == ErrorKind::interrupted;
}

uint64_t checked_add(uint64_t a, uint64_t b) {
  uint64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum) || sum > kLargestSize) {
    fail(ErrorKind::corrupt, "a size of {} plus {} is impossibly large", a, b);
  }
  return sum;
}

uint64_t checked_multiply(uint64_t a, uint64_t b) {
  uint64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product) || product > kLargestSize) {
    fail(ErrorKind::corrupt, "a size of {} times {} is impossibly large", a, b);
  }
  return product;
}

}  // namespace ckavg
