#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "ckavg/version.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/signals.h"
#include "store/files.h"

namespace ckavg::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kWrongUsage = 2;

std::string list_commands(const std::vector<Command>& commands) {
  std::vector<std::vector<std::string>> rows;
  rows.reserve(commands.size());
  for (const Command& command : commands) {
    rows.push_back({"", std::string(command.syntax.name), std::string(command.syntax.summary)});
  }
  return "\nCommands, each with its own --help:\n" + table(rows);
}

// The first word may be an input, so it counts as a mistyped command only if no file has that name.
void check_spelling(const std::string& word, const std::vector<Command>& commands) {
  if (word.find_first_of("./") != std::string::npos || word.starts_with('-') || is_file(word) ||
      is_folder(word))
    return;
  for (const Command& command : commands) {
    if (word.size() > 3 && is_misspelling(word, command.syntax.name)) {
      fail(ErrorKind::usage, "there is no command or input {}. Did you mean {}?", quote(word),
           command.syntax.name);
    }
  }
}

// Replaces URLs that hold secrets by aliases, before any message can show them. The words after
// "--" are the user's own command, and stay as they are.
void hide_secrets(std::vector<std::string>& words) {
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    const size_t start = word->starts_with("--") ? word->find('=') + 1 : 0;
    *word = word->substr(0, start) + without_secrets(word->substr(start)).native();
  }
}

// Programs from before there was such a command may have a checkpoint or a run called "merge".
bool is_input_called_merge(const std::vector<std::string>& words) {
  const auto is_config = [](const std::string& word) {
    return is_one_of(lowercase(std::filesystem::path(word).extension().native()),
                     {".yml", ".yaml"});
  };
  return words.front() == "merge" && is_taken("merge") && std::ranges::none_of(words, is_config);
}

void dispatch(std::vector<std::string> words, Console& console) {
  const std::vector<Command> commands = all_commands();
  if (words.empty()) fail(ErrorKind::usage, "no inputs are named. 'ckavg -h' shows how");
  hide_secrets(words);
  if (words.front() == "help" && words.size() <= 2) {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  if (is_input_called_merge(words)) words.insert(words.begin(), "average");
  const auto named = std::ranges::find(commands, words.front(),
                                       [](const Command& command) { return command.syntax.name; });
  const Command& command = named == commands.end() ? commands.front() : *named;
  if (named == commands.end()) check_spelling(words.front(), commands);
  if (named != commands.end()) words.erase(words.begin());

  const Arguments arguments(command.syntax, words);
  console.quiet = arguments.has("quiet");
  if (arguments.has("help")) {
    const bool is_brief = std::ranges::count(words, "--help") == 0;
    console.print((is_brief ? command.syntax.brief_help() : command.syntax.help()) +
                  (named == commands.end() ? list_commands(commands) : ""));
  } else if (arguments.has("version")) {
    console.print(fmt::format("ckavg {}\n", version()));
  } else {
    warn_of_usage(arguments.overridden,
                  {.strict = arguments.has("strict"), .allow = arguments.all("allow")}, console);
    command.run(arguments, console);
  }
  if (console.lost_reader()) end_by_broken_pipe();
  if (console.lost_output()) fail(ErrorKind::io, "cannot write the result to standard output");
}

int run(const std::vector<std::string>& words) {
  Console console;
  // Known before parsing, so that a wrong command line is reported as JSON too.
  const auto own_end = std::ranges::find(words, "--");
  console.json = std::find(words.begin(), own_end, "--json") != own_end;
  catch_signals();
  const ContextScope scope({.should_stop = stop_requested});
  try {
    dispatch(words, console);
    return 0;
  } catch (const Error& error) {
    console.error(to_string(error.kind()), error.what(), error.cause());
    resend_caught_signal();
    return error.kind() == ErrorKind::usage ? kWrongUsage : kFailed;
  } catch (const std::filesystem::filesystem_error& error) {
    console.error(to_string(ErrorKind::io), error.what());
  } catch (const std::bad_alloc&) {
    console.error(to_string(ErrorKind::io), "out of memory");
  } catch (const std::exception& error) {
    console.error("internal", error.what());
  }
  return kFailed;
}

}  // namespace

std::vector<Command> all_commands() {
  return {average_command(), merge_command(),  inspect_command(),
          diff_command(),    ring_command(),   watch_command(),
          search_command(),  commit_command(), completion_command()};
}

}  // namespace ckavg::cli

int main(int argc, char** argv) { return ckavg::cli::run({argv + std::min(argc, 1), argv + argc}); }
