#include "cli/console.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>

#include "base/text.h"

namespace ckavg::cli {
namespace {

bool write_to(std::FILE* stream, std::string_view text) {
  return std::fwrite(text.data(), 1, text.size(), stream) == text.size() &&
         std::fflush(stream) == 0;
}

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void Console::print(std::string_view text) {
  clear_bar();
  if (write_to(stdout, text)) return;
  lost_output_ = true;
  lost_reader_ = errno == EPIPE;
}

void Console::print_json(const OrderedJson& value) { print(to_text(value) + '\n'); }

void Console::print_path(const std::filesystem::path& path) {
  print((::isatty(STDOUT_FILENO) != 0 ? printable(path.native()) : path.native()) + '\n');
}

void Console::note(std::string_view line) {
  if (!quiet) say(line);
}

void Console::show(const std::vector<Diagnostic>& diagnostics, Severity severity) {
  for (const Diagnostic& diagnostic : diagnostics) {
    if (diagnostic.severity != severity) continue;
    if (severity == Severity::note) {
      note("note: " + diagnostic.message);
    } else {
      say(fmt::format("ckavg: warning: {} [{}]", diagnostic.message, diagnostic.code));
    }
  }
}

void Console::error(std::string_view kind, std::string_view message, Cause cause) {
  say(fmt::format("ckavg: error: {}", message));
  OrderedJson fields = {{"kind", kind}, {"message", message}};
  if (cause != Cause::other) fields["cause"] = to_string(cause);
  if (json) print_json({{"error", fields}});
}

void Console::say(std::string_view line) {
  const std::scoped_lock lock(mutex_);
  clear_bar();
  std::string safe;
  for (const std::string& part : split(line, '\n')) safe += printable(part) + '\n';
  write_to(stderr, safe);
}

void Console::progress(uint64_t done, uint64_t total) {
  if (quiet || ::isatty(STDERR_FILENO) == 0) return;
  if (!std::exchange(working_, done < total)) start_ = Clock::now();
  const double elapsed = std::chrono::duration<double>(Clock::now() - start_).count();
  if (elapsed < 0.15 || done == 0) return;

  const double share = static_cast<double>(done) / static_cast<double>(total);
  const auto left = std::lround((elapsed / share) - elapsed);
  const std::string figures = fmt::format(
      " {:3.0f}%  {} of {}  {}/s  {}:{:02} left", 100 * share, byte_count(done), byte_count(total),
      byte_count(static_cast<uint64_t>(static_cast<double>(done) / elapsed)), left / 60, left % 60);
  const size_t columns = terminal_width();
  const size_t width = std::clamp<size_t>(columns, 65, 100) - 60;
  std::string bar(static_cast<size_t>(share * static_cast<double>(width)), '#');
  bar.resize(width, '.');
  const std::string line = fmt::format("[{}]{}", bar, figures).substr(0, columns - 1);
  write_to(stderr, fmt::format("\r{}\x1b[K", line));
  bar_shown_ = true;
}

void Console::clear_bar() {
  if (std::exchange(bar_shown_, false)) write_to(stderr, "\r\x1b[K");
}

std::string table(const std::vector<std::vector<std::string>>& rows) {
  constexpr size_t kWidest = 80;  // One long name should not push every row aside.
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::clamp(printable(row[i]).size(), widths[i], kWidest);
    }
  }
  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += fmt::format("{:{}}  ", printable(row[i]), widths[i]);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

}  // namespace ckavg::cli
