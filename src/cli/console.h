#pragma once

#include <chrono>
#include <filesystem>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/diagnostics.h"
#include "ckavg/error.h"
#include "codec/json.h"

namespace ckavg::cli {

/// Does all of the program's printing. Standard output carries the result, and standard error the
/// rest.
class Console {
 public:
  bool json = false;
  bool quiet = false;

  /// Warnings about the command line, which have been shown and must still be added to the JSON
  /// result.
  Diagnostics usage_warnings;

  void print(std::string_view text);
  void print_json(const OrderedJson& value);

  /// Prints the path unchanged for a script, or with control characters escaped for a terminal.
  void print_path(const std::filesystem::path& path);

  void note(std::string_view line);

  /// Prints the diagnostics that have the given severity. Notes are left out if `quiet` is set.
  void show(const std::vector<Diagnostic>& diagnostics, Severity severity);

  void error(std::string_view kind, std::string_view message, Cause cause = Cause::other);

  /// Draws a progress bar, if standard error is a terminal and the work has lasted long enough.
  void progress(uint64_t done, uint64_t total);

  /// Returns whether writing to standard output failed, so that the result did not arrive.
  [[nodiscard]] bool lost_output() const { return lost_output_; }

  /// Returns whether standard output is a pipe that its reader has closed, as `head` does.
  [[nodiscard]] bool lost_reader() const { return lost_reader_; }

 private:
  using Clock = std::chrono::steady_clock;

  void say(std::string_view line);
  void clear_bar();

  std::mutex mutex_;  // Concurrent scorers print progress notes from several threads.
  Clock::time_point start_;
  bool working_ = false;
  bool bar_shown_ = false;
  bool lost_output_ = false;
  bool lost_reader_ = false;
};

/// Formats rows of cells as lines. Each column is as wide as its widest cell, up to 80 characters.
std::string table(const std::vector<std::vector<std::string>>& rows);

}  // namespace ckavg::cli
