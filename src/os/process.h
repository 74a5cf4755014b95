#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace ckavg {

struct ProcessResult;

struct ProcessOptions {
  /// Whether to collect the child's output in the result. If false, both of its streams go to our
  /// standard error, which keeps our standard output for ckavg's own results.
  bool capture = false;
  std::optional<double> timeout_seconds;
  std::function<bool()> should_stop;

  /// Called repeatedly while the child runs, with the elapsed time and the output so far.
  std::function<void(double seconds, const ProcessResult&)> meanwhile;
};

struct ProcessResult {
  std::string failure;  ///< Such as "exited with status 3". Empty on success.
  std::string output;   ///< Standard output. Only the end is kept if it is very long.
  std::string both;     ///< Like `output`, but both streams in order of arrival.
};

/// Returns `command` with every `mark` in its words replaced by `text`.
std::vector<std::string> replaced(std::vector<std::string> command, std::string_view mark,
                                  const std::string& text);

/// Returns `command` with every "{}" replaced by `path`.
std::vector<std::string> with_path(std::vector<std::string> command,
                                   const std::filesystem::path& path);

/// Runs a program with no shell and no standard input. On a timeout, or if `should_stop` returns
/// true, kills the program and all its children. Throws if `should_stop` returned true or the
/// program cannot be started. Other failures are reported in the result.
ProcessResult run_process(const std::vector<std::string>& command, const ProcessOptions& options);

}  // namespace ckavg
