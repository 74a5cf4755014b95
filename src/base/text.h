// Small helpers for parsing text and formatting messages.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// Returns `text` with control characters and invalid UTF-8 escaped as \xNN, so that it is safe to
/// print.
std::string printable(std::string_view text);

/// Formats text from a user or a file for a message: escapes it with `printable`, cuts out the
/// middle if it is very long, and puts it in quotes.
std::string quote(std::string_view text);

/// Quotes up to `most` names and counts the rest: "'a', 'b', 'c' and 4 more".
std::string quote_some(const std::vector<std::string>& names, size_t most = 3);

/// Quotes `word` so that a POSIX shell or bash reads it back unchanged, as one argument.
std::string shell_word(std::string_view word);

/// Formats a count with its noun: "1 tensor", "2 tensors".
std::string count_of(uint64_t count, std::string_view noun);

/// Formats a size in decimal units: "757.3 MB".
std::string byte_count(uint64_t bytes);

/// Parses all of `text` as a number, regardless of the locale. Returns nullopt on failure.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_number(std::string_view text);

std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Returns `text` without surrounding whitespace or a leading byte-order mark.
std::string trimmed(std::string_view text);

/// Whether `text` is one or more hexadecimal digits.
bool is_hexadecimal(std::string_view text);

/// Returns the value of the first of these environment variables that is set and not empty, or "".
std::string environment(std::initializer_list<const char*> names);

/// Whether an environment variable is "1", "true", "yes" or "on", in any case.
bool is_switched_on(const char* name);

std::string lowercase(std::string_view text);
bool contains(std::string_view text, std::string_view part);
bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices);

/// Whether `typed`, once in lower case, is within two wrong, missing or extra letters of `word`.
bool is_misspelling(std::string_view typed, std::string_view word);

}  // namespace ckavg
