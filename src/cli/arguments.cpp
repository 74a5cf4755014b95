#include "cli/arguments.h"

#define CXXOPTS_NO_REGEX
#include <cxxopts.hpp>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "cli/console.h"

namespace ckavg::cli {
namespace {

// Every value is declared as text, since cxxopts would split a list at the commas in a path or a
// pattern.
cxxopts::Options make_parser(const Syntax& syntax) {
  cxxopts::Options parser("ckavg", fmt::format("{}\n", syntax.summary));
  parser.custom_help(std::string(syntax.usage)).set_width(100);
  for (const OptionGroup& group : syntax.groups) {
    for (const Option& option : group.options) {
      parser.add_options(std::string(group.title))(
          std::string(option.name), std::string(option.help),
          option.value.empty() ? cxxopts::value<bool>() : cxxopts::value<std::string>(),
          std::string(option.value));
    }
  }
  return parser;
}

const Option& find_option(const Syntax& syntax, std::string_view word) {
  std::vector<const Option*> extended;
  for (const OptionGroup& group : syntax.groups) {
    for (const Option& option : group.options) {
      const std::string name = "--" + option.long_name();
      if (word == name || word == "-" + option.short_name()) return option;
      if (option.abbreviates && word.size() > 2 && name.starts_with(word)) {
        extended.push_back(&option);
      }
    }
  }
  if (extended.size() == 1) return *extended.front();
  if (extended.empty()) fail(ErrorKind::usage, "there is no option {}", quote(word));
  fail(ErrorKind::usage, "{} could be --{} or --{}", quote(word), extended[0]->long_name(),
       extended[1]->long_name());
}

bool is_option(std::string_view word) {
  return word.size() > 1 && word.front() == '-' && !parse_number(split(word, ',').front());
}

}  // namespace

std::string Option::long_name() const { return split(name, ',').back(); }

std::string Option::short_name() const {
  return contains(name, ",") ? split(name, ',').front() : "";
}

std::string Syntax::help() const {
  std::vector<std::string> titles;
  titles.reserve(groups.size());
  for (const OptionGroup& group : groups) titles.emplace_back(group.title);
  std::string text;
  for (const std::string& line : split(make_parser(*this).help(titles), '\n')) {
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return fmt::format("{}Examples:\n{}", text, examples);
}

std::string Syntax::brief_help() const {
  if (common.empty()) return help();
  std::vector<std::vector<std::string>> rows;
  for (const auto& [long_name, text] : common) {
    const Option& option = find_option(*this, fmt::format("--{}", long_name));
    const std::string short_form =
        option.short_name().empty() ? "" : "-" + option.short_name() + ", ";
    rows.push_back(
        {"", fmt::format("{}--{} {}", short_form, long_name, option.value), std::string(text)});
  }
  return fmt::format(
      "{}\n\nUsage: ckavg {}\n\nCommon options (--help has all of them):\n{}\nExamples:\n{}",
      summary, usage, table(rows), examples);
}

// cxxopts has no abbreviations and no option with several values, so the words are first brought
// into the one form "--name value".
Arguments::Arguments(const Syntax& syntax, const std::vector<std::string>& words) {
  std::vector<std::string> plain = {"ckavg"};
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--") {
      if (syntax.takes_command) command.assign(word + 1, words.end());
      if (!syntax.takes_command) paths.insert(paths.end(), word + 1, words.end());
      break;
    }
    if (!is_option(*word)) {
      paths.emplace_back(*word);
      continue;
    }
    const size_t equals = word->find('=');
    const Option& option = find_option(syntax, word->substr(0, equals));
    const std::string name = "--" + option.long_name();
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = word->substr(equals + 1);
    } else if (!option.value.empty() && word + 1 != words.end() && !is_option(word[1])) {
      value = *++word;
    }
    if (value.has_value() == option.value.empty()) {
      fail(ErrorKind::usage, "{} takes {}", name, value ? "no value" : option.value);
    }
    // In "--inputs a b", the value a is a path, and b follows as an ordinary path.
    if (value && option.value.ends_with("...")) paths.emplace_back(*value);
    plain.push_back(name);
    if (value) plain.push_back(*value);
  }

  std::vector<const char*> argv;
  argv.reserve(plain.size());
  for (const std::string& word : plain) argv.push_back(word.c_str());
  cxxopts::Options parser = make_parser(syntax);
  const cxxopts::ParseResult result = parser.parse(static_cast<int>(argv.size()), argv.data());
  for (const cxxopts::KeyValue& option : result.arguments()) {
    const std::optional<std::string> earlier = text(option.key());
    if (earlier && earlier != option.value() && !find_option(syntax, "--" + option.key()).repeats) {
      overridden.add(Code::no_effect,
                     "--{} {} has no effect, because the later --{} {} replaces it", option.key(),
                     quote(*earlier), option.key(), quote(option.value()));
    }
    given_.emplace_back(option.key(), option.value());
  }
}

std::vector<std::string> Arguments::all(std::string_view name) const {
  std::vector<std::string> values;
  for (const auto& [key, value] : given_) {
    if (key == name) values.push_back(value);
  }
  return values;
}

std::optional<std::string> Arguments::text(std::string_view name) const {
  const auto last = std::ranges::find(given_.rbegin(), given_.rend(), name, [](const auto& option) {
    return std::string_view(option.first);
  });
  return last == given_.rend() ? std::nullopt : std::optional(last->second);
}

std::optional<int64_t> Arguments::integer(std::string_view name) const {
  return has(name) ? std::optional(required_integer(name)) : std::nullopt;
}

std::optional<double> Arguments::seconds(std::string_view name) const {
  if (!has(name)) return std::nullopt;
  const std::optional<double> value = parse_number(required(name));
  if (!value || !(*value >= 0 && *value < 1e9)) {
    fail(ErrorKind::usage, "--{} takes a number of seconds, not {}", name, quote(required(name)));
  }
  return value;
}

std::string Arguments::required(std::string_view name) const {
  const std::optional<std::string> value = text(name);
  if (!value) fail(ErrorKind::usage, "--{} is missing", name);
  return *value;
}

int64_t Arguments::required_integer(std::string_view name) const {
  const std::optional<int64_t> value = parse_integer(required(name));
  if (!value) {
    fail(ErrorKind::usage, "--{} takes a whole number, not {}", name, quote(required(name)));
  }
  return *value;
}

size_t Arguments::position(std::string_view name, const std::vector<std::string>& choices) const {
  const auto found = std::ranges::find(choices, required(name));
  if (found == choices.end()) {
    fail(ErrorKind::usage, "--{} takes {}, not {}", name, join(choices, " or "),
         quote(required(name)));
  }
  return static_cast<size_t>(found - choices.begin());
}

void Arguments::at_most_one(const std::vector<std::string_view>& names) const {
  std::vector<std::string_view> present;
  std::ranges::copy_if(names, std::back_inserter(present), [&](auto name) { return has(name); });
  if (present.size() > 1) {
    fail(ErrorKind::usage, "--{} cannot be combined with --{}", present[0], present[1]);
  }
}

}  // namespace ckavg::cli
