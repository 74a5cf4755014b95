#include "cli/scorers.h"

#include <poll.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "cli/signals.h"
#include "os/process.h"

namespace ckavg::cli {
namespace {

// The lines that have text, without their colours. A progress bar's redraws count as lines.
std::vector<std::string> lines_of(std::string_view text) {
  std::vector<std::string> lines(1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i).starts_with("\x1b[")) {
      i = std::min(text.find_first_not_of("0123456789;?", i + 2), text.size());
    } else if (text[i] == '\n' || text[i] == '\r') {
      lines.emplace_back();
    } else {
      lines.back() += text[i];
    }
  }
  std::erase_if(
      lines, [](const auto& line) { return line.find_first_not_of(" \t") == std::string::npos; });
  return lines;
}

std::string_view end_of(std::string_view line, size_t size) {
  return line.substr(line.size() - std::min(line.size(), size));
}

std::optional<double> last_number(const std::string& line) {
  // "nan" counts, so that "epoch 3 loss nan" is a failure and not 3. The 4 of "BLEU4" does not.
  static const Pattern number(
      R"((?:^|[^\w.])([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity)(?![a-z]))))");
  const std::vector<Pattern::Groups> found =
      number.find_all(lowercase(end_of(line, Pattern::kLongestText)));
  return found.empty() ? std::nullopt : parse_number(found.back().front());
}

std::optional<double> last_match(const std::vector<std::string>& lines, const Pattern& pattern) {
  for (const std::string& line : std::views::reverse(lines)) {
    const std::vector<Pattern::Groups> found =
        pattern.find_all(end_of(line, Pattern::kLongestText));
    if (!found.empty()) return parse_number(found.back().front());
  }
  return std::nullopt;
}

Score failure(std::string reason, const std::vector<std::string>& lines) {
  for (size_t i = lines.size() - std::min<size_t>(lines.size(), 4); i < lines.size(); ++i) {
    reason += "\n    | " + printable(end_of(lines[i], 160));
  }
  return {.failure = "the scorer " + reason};
}

std::string read_answer() {
  std::string line;
  while (!stop_requested()) {
    pollfd input{STDIN_FILENO, POLLIN, 0};
    if (::poll(&input, 1, 50) <= 0) continue;
    char c = 0;
    if (::read(STDIN_FILENO, &c, 1) != 1) {
      fail(ErrorKind::command, "standard input ended before a score came");
    }
    if (c == '\n') return line;
    line += c;
  }
  fail(ErrorKind::interrupted, "interrupted");
}

}  // namespace

Scorer command_scorer(const std::vector<std::string>& command, const std::string& pattern,
                      std::optional<double> timeout_seconds) {
  if (std::ranges::none_of(command, [](const auto& word) { return contains(word, "{}"); })) {
    fail(ErrorKind::usage, "search needs a scorer after --, with {{}} for the candidate's path");
  }
  const Pattern compiled(pattern);
  if (!pattern.empty() && compiled.group_count() != 1) {
    fail(ErrorKind::usage, "--score-regex needs exactly one group, for the score");
  }
  return [=](const std::filesystem::path& candidate) -> Score {
    const ProcessResult done =
        run_process(with_path(command, candidate), {true, timeout_seconds, stop_requested});
    const std::vector<std::string> both = lines_of(done.both);
    if (!done.failure.empty()) return failure(done.failure, both);
    std::optional<double> score;
    if (!pattern.empty()) {
      score = last_match(both, compiled);
    } else if (std::vector<std::string> lines = lines_of(done.output); !lines.empty()) {
      // A scorer that echoes the path has not printed a score, though the path may hold digits.
      std::string& line = lines.back();
      if (const size_t at = line.rfind(candidate.native()); at != std::string::npos) {
        line.erase(at, candidate.native().size());
      }
      score = last_number(line);
    }
    return score && std::isfinite(*score) ? Score{score, ""}
                                          : failure("printed no finite score", both);
  };
}

Scorer asking_scorer(Console& console) {
  return [&console](const std::filesystem::path& candidate) -> Score {
    console.print_json({{"candidate", candidate.native()}});
    const std::string answer = read_answer();
    const std::optional<double> score = parse_number(answer);
    return {score, score ? "" : printable(answer)};
  };
}

}  // namespace ckavg::cli
