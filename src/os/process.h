#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckavg {

struct ProcessResult;

struct ProcessOptions {
  /// If false, both streams go to our standard error, so that our own output stays the result.
  bool capture = false;
  std::optional<double> timeout_seconds;
  std::function<bool()> should_stop;

  /// Called again and again while it runs, with what it has printed so far.
  std::function<void(double seconds, const ProcessResult&)> meanwhile;
};

struct ProcessResult {
  std::string failure;  ///< Such as "exited with status 3". Empty if it succeeded.
  std::string output;   ///< The end of its standard output.
  std::string both;     ///< The end of both streams, as they came.
};

std::vector<std::string> replaced(std::vector<std::string> command, std::string_view mark,
                                  const std::string& text);

/// `command` with every "{}" in it replaced by `path`.
std::vector<std::string> with_path(std::vector<std::string> command,
                                   const std::filesystem::path& path);

/// Runs a program with no shell and no standard input. On a timeout or a stop it is ended with all
/// its children. A stop, or a program that cannot be started, is an Error.
ProcessResult run_process(const std::vector<std::string>& command, const ProcessOptions& options);

}  // namespace ckavg
