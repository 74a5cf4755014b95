#include "cli/score_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/fail.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "frameworks/conventions.h"

namespace ckavg::cli {
namespace {

std::string end_of(std::string_view line) {
  return std::string(line.substr(line.size() - std::min(line.size(), Pattern::kLongestText)));
}

std::string with_plain_minus(std::string text) {
  constexpr std::string_view kMinusSign = "\u2212";
  for (size_t at = text.find(kMinusSign); at != std::string::npos; at = text.find(kMinusSign, at)) {
    text.replace(at, kMinusSign.size(), "-");
  }
  return text;
}

// "tensor(0.85, device='cuda:0')" and "np.float32(0.85)" become "0.85".
std::string with_bare_numbers(std::string_view line) {
  static const Pattern wrapped(
      R"((?:tensor|array|np\.float\d+|tf\.Tensor)\(\[?([^,()\[\]]+)\]?(?:, *[a-z_]+=(?:\(\)|[^,()])*)*\))");
  return wrapped.replace(with_plain_minus(end_of(line)), "$1");
}

struct Number {
  std::string before;  // The word before the number, if any.
  std::string text;
  std::string after;

  [[nodiscard]] bool is_no_score() const {
    const bool counts =
        is_one_of(before, {"epoch", "step", "steps", "iter", "iteration", "batch", "update",
                           "updates", "checkpoint", "seed", "rank", "gpu", "cuda", "n"});
    const bool is_time =
        is_one_of(before, {"time", "took", "elapsed", "runtime"}) ||
        is_one_of(after, {"s", "sec", "secs", "seconds", "ms", "min", "minutes", "it"});
    const bool is_size = is_one_of(
        after, {"samples", "examples", "images", "tokens", "sentences", "batches", "steps"});
    return counts || is_time || is_size;
  }
};

std::vector<Number> numbers_in(const std::string& line) {
  // "nan" counts, so that "epoch 3 loss nan" is a failure and not 3. The 4 of "BLEU4" does not.
  static const Pattern number(
      R"((?:^|([a-z_]+)[ :=]+|[^\w.])([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|(?:nan|inf|infinity)(?![a-z])))(?= ?([a-z]*)))");
  std::vector<Number> numbers;
  for (const Pattern::Groups& groups : number.find_all(line))
    numbers.push_back({groups[0], groups[1], groups[2]});
  return numbers;
}

}  // namespace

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

ScoreReading read_last_number(std::string_view line) {
  const std::string text = lowercase(with_bare_numbers(line));
  const std::vector<Number> numbers = numbers_in(text);
  if (numbers.empty()) return {};
  const Number& last = numbers.back();
  ScoreReading reading{.score = parse_number(last.text)};
  if (numbers.size() == 1) return reading;

  static const Pattern joined(R"(\d[,:/]\d[\d.]*\D*$)");
  static const Pattern fields(R"(\{\s*["'].*\})");
  const auto is_rival = [&](const Number& other) {
    return !other.is_no_score() && other.text != last.text;
  };
  if (joined.occurs_in(text)) {
    reading.doubt = "its last number is joined to the one before by a comma, a colon or a slash";
  } else if (fields.occurs_in(text)) {
    reading.doubt = "it has several fields";
  } else if (last.is_no_score() && std::ranges::any_of(numbers, is_rival)) {
    reading.doubt = "its last number is a count or a time";
  }
  reading.is_ambiguous = !reading.doubt.empty();
  if (reading.doubt.empty() && std::ranges::any_of(numbers, is_rival)) {
    reading.doubt = "it has other numbers that could be the score";
  }
  return reading;
}

std::optional<double> read_last_match(const std::vector<std::string>& lines,
                                      const Pattern& pattern) {
  for (const std::string& line : std::views::reverse(lines)) {
    const std::vector<Pattern::Groups> found = pattern.find_all(end_of(line));
    if (!found.empty()) return parse_number(with_plain_minus(found.back().front()));
  }
  return std::nullopt;
}

// The object is parsed as YAML, whose flow syntax covers both JSON and a printed Python dict.
std::optional<double> read_field(std::string_view text, const std::string& key) {
  const size_t end = text.rfind('}');
  size_t start = end;
  for (int depth = 1; depth > 0; depth += text[start] == '}' ? 1 : -1) {
    if (start == 0 || end == std::string_view::npos) return std::nullopt;
    start = text.find_last_of("{}", start - 1);
    if (start == std::string_view::npos) return std::nullopt;
  }
  // Unwrap the numbers line by line, since the whole object may exceed a pattern's limit on text.
  std::string object;
  for (const std::string& line : lines_of(text.substr(start, end + 1 - start))) {
    object += (line.size() <= Pattern::kLongestText ? with_bare_numbers(line) : line) + ' ';
  }
  try {
    const Json fields = parse_yaml(object);
    if (fields.contains(key)) return stored_number(fields.at(key), "");
    std::string path = key;
    std::ranges::replace(path, '.', '/');
    return stored_number(fields, path);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace ckavg::cli
