// Scripts for the Tab key. They are made from the tables that the parser uses, so they cannot lag
// behind it. They hold no text of the user's, and never run ckavg.

#include <algorithm>

#include "base/diagnostics.h"
#include "base/fail.h"
#include "base/text.h"
#include "cli/commands.h"

namespace ckavg::cli {
namespace {

std::vector<Option> options_of(const Command& command) {
  std::vector<Option> options;
  for (const OptionGroup& group : command.syntax.groups) {
    options.insert(options.end(), group.options.begin(), group.options.end());
  }
  return options;
}

// "-o" and "--output".
std::vector<std::string> spellings_of(const Option& option) {
  if (option.short_name().empty()) return {"--" + option.long_name()};
  return {"-" + option.short_name(), "--" + option.long_name()};
}

// The words that the value may be, with spaces between. Of "STEP|best" that is only "best", since a
// word in capitals stands for something that the user has to type.
std::string choices_of(const Option& option) {
  if (option.value == "CODE") return join(warning_names(), " ");
  std::vector<std::string> words =
      split(option.suggestions.empty() ? option.value : option.suggestions, '|');
  std::erase_if(words, [](const std::string& word) { return word != lowercase(word); });
  return join(words, " ");
}

bool takes_path(const Option& option) {
  // The path of --key leads into a checkpoint, and not to a file.
  return option.name != "key" && (option.value.starts_with("PATH") ||
                                  option.value.starts_with("FILE") || option.value == "DIR");
}

std::string command_names(const std::vector<Command>& commands, std::string_view separator) {
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const Command& command : commands) names.emplace_back(command.syntax.name);
  return join(names, separator);
}

std::string with_backslashes(std::string_view text, std::string_view special) {
  std::string escaped;
  for (const char c : text) {
    if (special.find(c) != std::string_view::npos) escaped += '\\';
    escaped += c;
  }
  return escaped;
}

std::string bash_script(const std::vector<Command>& commands) {
  std::string values;
  std::string flags;
  for (const Command& command : commands) {
    std::vector<std::string> all;
    for (const Option& option : options_of(command)) {
      for (const std::string& spelling : spellings_of(option)) {
        all.push_back(spelling);
        if (option.value.empty()) continue;
        values += fmt::format("    '{} {}') words='{}'{} ;;\n", command.syntax.name, spelling,
                              choices_of(option),
                              takes_path(option) ? "" : "; compopt +o default 2>/dev/null");
      }
    }
    flags += fmt::format("      {}' -'*) words='{}' ;;\n", command.syntax.name, join(all, " "));
  }
  return fmt::format(R"sh(_ckavg() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} command=average words=
  # Bash takes --name=value for three words.
  if [[ $word == = ]]; then
    word=
  elif [[ $before == = ]]; then
    before=${{COMP_WORDS[COMP_CWORD - 2]}}
  fi
  case ${{COMP_WORDS[1]}} in
    {alternatives}) ((COMP_CWORD == 1)) || command=${{COMP_WORDS[1]}} ;;
  esac
  case "$command $before" in
{values}    'completion completion') words='bash zsh fish' ;;
    *) case "$command $word" in
{flags}      *) ((COMP_CWORD > 1)) || words='{names}' ;;
    esac ;;
  esac
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}}
complete -o default -F _ckavg ckavg
)sh",
                     fmt::arg("alternatives", command_names(commands, "|")),
                     fmt::arg("names", command_names(commands, " ")), fmt::arg("values", values),
                     fmt::arg("flags", flags));
}

// An argument of zsh's _arguments: *--name=[help]:VALUE:action. The star lets it be repeated.
std::string zsh_specification(const Option& option, const std::string& spelling) {
  const std::string help = with_backslashes(option.help, "[]\\");
  if (option.value.empty()) return shell_word(fmt::format("{}[{}]", spelling, help));
  const std::string choices = choices_of(option);
  const std::string listed = choices.empty() ? " " : "(" + choices + ")";
  return shell_word(fmt::format("*{}{}[{}]:{}:{}", spelling, spelling.starts_with("--") ? "=" : "",
                                help, option.value, takes_path(option) ? "_files" : listed));
}

std::string zsh_script(const std::vector<Command>& commands) {
  std::string cases;
  for (const Command& command : commands) {
    cases += fmt::format("    {}) _arguments -S \\\n", command.syntax.name);
    for (const Option& option : options_of(command)) {
      for (const std::string& spelling : spellings_of(option)) {
        cases += fmt::format("      {} \\\n", zsh_specification(option, spelling));
      }
    }
    cases += command.syntax.name == "completion" ? "      ':shell:(bash zsh fish)' ;;\n"
                                                 : "      '*:path:_files' ;;\n";
  }
  return fmt::format(R"sh(#compdef ckavg
_ckavg() {{
  local command=average
  if ((CURRENT == 2)); then
    compadd {names}
  elif [[ $words[2] == ({alternatives}) ]]; then
    command=$words[2]
    shift words
    ((CURRENT--))
  fi
  case $command in
{cases}  esac
}}
# As a file on $fpath, this is run at the first Tab. Otherwise it is being sourced.
if [[ $funcstack[1] == _ckavg ]]; then _ckavg "$@"; else compdef _ckavg ckavg; fi
)sh",
                     fmt::arg("alternatives", command_names(commands, "|")),
                     fmt::arg("names", command_names(commands, " ")), fmt::arg("cases", cases));
}

std::string fish_word(std::string_view text) { return "'" + with_backslashes(text, "'\\") + "'"; }

std::string fish_script(const std::vector<Command>& commands) {
  std::string script = fmt::format(R"sh(function __ckavg_runs
    set -l command (commandline -opc)[2]
    contains -- "$command" {}; or set command average
    test $command = $argv[1]
end
complete -c ckavg -n '__ckavg_runs completion' -f -a 'bash zsh fish'
)sh",
                                   command_names(commands, " "));
  for (const Command& command : commands) {
    script +=
        fmt::format("complete -c ckavg -n 'test (count (commandline -opc)) = 1' -a {} -d {}\n",
                    command.syntax.name, fish_word(command.syntax.summary));
    for (const Option& option : options_of(command)) {
      script += fmt::format("complete -c ckavg -n '__ckavg_runs {}' -l {}", command.syntax.name,
                            option.long_name());
      if (!option.short_name().empty()) script += " -s " + option.short_name();
      if (!option.value.empty()) script += takes_path(option) ? " -r" : " -x";
      if (!choices_of(option).empty()) script += " -a " + fish_word(choices_of(option));
      script += " -d " + fish_word(option.help) + '\n';
    }
  }
  return script;
}

void run_completion(const Arguments& arguments, Console& console) {
  const std::string shell = arguments.paths.size() == 1 ? arguments.paths.front().native() : "";
  if (shell == "bash") {
    console.print(bash_script(all_commands()));
  } else if (shell == "zsh") {
    console.print(zsh_script(all_commands()));
  } else if (shell == "fish") {
    console.print(fish_script(all_commands()));
  } else {
    fail(ErrorKind::usage, "completion takes the name of one shell: bash, zsh or fish");
  }
}

}  // namespace

Command completion_command() {
  return {{.name = "completion",
           .usage = "completion bash|zsh|fish",
           .summary = "Print the script that makes a shell's Tab key complete ckavg's options.",
           .groups = {{"Run", {{"h,help", "", "Print this help"}}}},
           .examples = "  source <(ckavg completion bash)   # in ~/.bashrc\n"
                       "  source <(ckavg completion zsh)    # in ~/.zshrc, after compinit\n"
                       "  ckavg completion fish | source    # in ~/.config/fish/config.fish\n"},
          run_completion};
}

}  // namespace ckavg::cli
