// The command line, parsed against a command's table of options. Only this unit sees cxxopts.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/diagnostics.h"

namespace ckavg::cli {

struct Option {
  std::string_view name;   ///< "output", or "o,output" with a short form.
  std::string_view value;  ///< What the help calls its value. Empty for a flag.
  std::string_view help;
  bool abbreviates = false;      ///< Accept any unambiguous prefix of the name, as argparse does.
  std::string_view suggestions;  ///< For a shell to offer, as "a|b", if `value` does not list them.
  bool repeats = false;          ///< Every value counts. For other options, only the last one does.

  [[nodiscard]] std::string long_name() const;
  [[nodiscard]] std::string short_name() const;  ///< Empty if the option has no short form.
};

struct OptionGroup {
  std::string_view title;
  std::vector<Option> options;
};

struct Syntax {
  std::string_view name;
  std::string_view usage;
  std::string_view summary;
  std::vector<OptionGroup> groups;
  std::string_view examples;
  bool takes_command = false;  ///< Whether "--" starts a command of the user's, or more paths.

  /// The options that -h shows, each by its long name and with a text that fits 80 columns. If
  /// there are none, -h shows them all.
  std::vector<std::pair<std::string_view, std::string_view>> common;

  [[nodiscard]] std::string help() const;        ///< For --help.
  [[nodiscard]] std::string brief_help() const;  ///< For -h.
};

/// The parsed words. Every getter throws a usage error for a value of the wrong kind.
class Arguments {
 public:
  Arguments(const Syntax& syntax, const std::vector<std::string>& words);

  [[nodiscard]] bool has(std::string_view name) const { return !all(name).empty(); }
  [[nodiscard]] std::vector<std::string> all(std::string_view name) const;

  /// If an option is repeated, these return its last value.
  [[nodiscard]] std::optional<std::string> text(std::string_view name) const;
  [[nodiscard]] std::optional<int64_t> integer(std::string_view name) const;
  [[nodiscard]] std::optional<double> seconds(std::string_view name) const;
  [[nodiscard]] std::string required(std::string_view name) const;
  [[nodiscard]] int64_t required_integer(std::string_view name) const;

  /// The value's place among `choices`, as an enum that is declared in the same order.
  template <typename Enum>
  [[nodiscard]] std::optional<Enum> choice(std::string_view name,
                                           const std::vector<std::string>& choices) const {
    if (!has(name)) return std::nullopt;
    return static_cast<Enum>(position(name, choices));
  }

  /// Throws if more than one of `names` is given.
  void at_most_one(const std::vector<std::string_view>& names) const;

  std::vector<std::filesystem::path> paths;
  std::vector<std::string> command;
  Diagnostics overridden;  ///< Warnings of values that a later, different value replaces.

 private:
  [[nodiscard]] size_t position(std::string_view name,
                                const std::vector<std::string>& choices) const;

  std::vector<std::pair<std::string, std::string>> given_;
};

}  // namespace ckavg::cli
