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

/// All that the program prints. Standard output carries the result, and standard error the rest.
class Console {
 public:
  bool json = false;
  bool quiet = false;

  /// Warnings about the command line, which have been shown and are still to join the JSON result.
  Diagnostics usage_warnings;

  void print(std::string_view text);
  void print_json(const OrderedJson& value);

  /// The path as it is for a script, and with its control characters spelled out for a terminal.
  void print_path(const std::filesystem::path& path);

  void note(std::string_view line);

  /// Those of `diagnostics` that have the severity. Notes are left out if `quiet` is set.
  void show(const std::vector<Diagnostic>& diagnostics, Severity severity);

  void error(std::string_view kind, std::string_view message, Cause cause = Cause::other);

  /// Draws a bar, on a terminal and once the work has lasted long enough to need one.
  void progress(uint64_t done, uint64_t total);

  /// Whether standard output failed, so that the result did not arrive.
  [[nodiscard]] bool lost_output() const { return lost_output_; }

  /// Whether standard output is a pipe that its reader has closed, as `head` does.
  [[nodiscard]] bool lost_reader() const { return lost_reader_; }

 private:
  using Clock = std::chrono::steady_clock;

  void say(std::string_view line);
  void clear_bar();

  std::mutex mutex_;  // Scorers that run side by side say that they are at work.
  Clock::time_point start_;
  bool working_ = false;
  bool bar_shown_ = false;
  bool lost_output_ = false;
  bool lost_reader_ = false;
};

/// Rows of cells as lines, each column as wide as its widest cell.
std::string table(const std::vector<std::vector<std::string>>& rows);

}  // namespace ckavg::cli
