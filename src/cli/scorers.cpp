#include "cli/scorers.h"

#include <poll.h>
#include <unistd.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>

#include "base/context.h"
#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "cli/score_text.h"
#include "cli/signals.h"
#include "os/process.h"

namespace ckavg::cli {
namespace {

std::string_view last_bytes(std::string_view line, size_t size) {
  return line.substr(line.size() - std::min(line.size(), size));
}

Score failure(std::string reason, const std::vector<std::string>& lines) {
  for (size_t i = lines.size() - std::min<size_t>(lines.size(), 4); i < lines.size(); ++i) {
    reason += "\n    | " + printable(last_bytes(lines[i], 160));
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

class CommandScorer {
 public:
  CommandScorer(const ScoringCommand& command, Console& console)
      : command_(command), pattern_(command.pattern), console_(console) {
    if (std::ranges::none_of(command.words,
                             [](const auto& word) { return contains(word, "{}"); })) {
      fail(ErrorKind::usage, "search needs a scorer after --, with {{}} for the candidate's path");
    }
    if (!command.pattern.empty() && pattern_.group_count() != 1) {
      fail(ErrorKind::usage, "--score-regex needs exactly one group, for the score");
    }
  }

  Score score(const std::filesystem::path& candidate) {
    const ProcessResult done = run_in_a_slot(candidate);
    const std::vector<std::string> both = lines_of(done.both);
    if (!done.failure.empty()) return failure(done.failure, both);
    std::optional<double> score;
    if (!command_.pattern.empty()) {
      score = read_last_match(both, pattern_);
    } else if (!command_.key.empty()) {
      score = read_field(done.output, command_.key);
    } else if (const std::vector<std::string> lines = lines_of(done.output); !lines.empty()) {
      score = read_line(lines.back(), candidate);
    }
    if (score && std::isfinite(*score)) return {score, ""};
    return failure(
        "printed no finite score" + (command_.key.empty() ? "" : " under " + quote(command_.key)),
        both);
  }

 private:
  ProcessResult run_in_a_slot(const std::filesystem::path& candidate) {
    std::unique_lock lock(mutex_);
    size_t slot = 0;
    while (!busy_slots_.insert(slot).second) ++slot;
    lock.unlock();
    const std::shared_ptr<void> on_exit(nullptr, [&](void* /*none*/) {
      const std::scoped_lock again(mutex_);
      busy_slots_.erase(slot);
    });

    double next_word = 5;
    const auto show_work = [&](double seconds, const ProcessResult& so_far) {
      if (seconds < next_word) return;
      next_word = std::min(3 * next_word, next_word + 300);
      const std::vector<std::string> lines = lines_of(last_bytes(so_far.both, 1000));
      console_.note(
          fmt::format("       still scoring after {:.0f} s{}", seconds,
                      lines.empty() ? "" : ": " + std::string(last_bytes(lines.back(), 100))));
    };
    const std::vector<std::string> words = replaced(command_.words, "{slot}", std::to_string(slot));
    return run_process(with_path(words, candidate), {.capture = true,
                                                     .timeout_seconds = command_.timeout_seconds,
                                                     .should_stop = current_context().should_stop,
                                                     .meanwhile = show_work});
  }

  std::optional<double> read_line(std::string line, const std::filesystem::path& candidate) {
    // A scorer that echoes the path has not printed a score, though the path may hold digits.
    if (const size_t at = line.rfind(candidate.native()); at != std::string::npos) {
      line.erase(at, candidate.native().size());
    }
    const ScoreReading reading = read_last_number(line);
    if (reading.doubt.empty()) return reading.score;
    const std::string message = fmt::format(
        "the scorer's last line is {}, and {}. Say which number is the score with --score-key or "
        "--score-regex",
        quote(last_bytes(line, 160)), reading.doubt);
    if (reading.is_ambiguous) fail(ErrorKind::command, "{}", message);
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(has_doubted_, true)) command_.on_doubt(message);
    return reading.score;
  }

  ScoringCommand command_;
  Pattern pattern_;
  Console& console_;
  std::mutex mutex_;
  std::set<size_t> busy_slots_;
  bool has_doubted_ = false;
};

}  // namespace

Scorer command_scorer(const ScoringCommand& command, Console& console) {
  return std::bind_front(&CommandScorer::score, std::make_shared<CommandScorer>(command, console));
}

Scorer asking_scorer(Console& console) {
  return [&console](const std::filesystem::path& candidate) -> Score {
    console.print_json({{"candidate", candidate.native()}});
    const std::string answer = trimmed(read_answer());
    const std::optional<double> score = parse_number(answer);
    return {score, score ? "" : printable(answer)};
  };
}

}  // namespace ckavg::cli
