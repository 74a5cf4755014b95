// Small helpers for reading and wording text.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg {

/// `text` with control characters and invalid UTF-8 spelled as \xNN, so that it is safe to show.
std::string printable(std::string_view text);

/// A user's or a file's text as it stands in a message: printable, bounded and in quotes.
std::string quote(std::string_view text);

/// "'a', 'b', 'c' and 4 more".
std::string quote_some(const std::vector<std::string>& names, size_t most = 3);

/// `word` as one argument that a POSIX shell or bash reads back unchanged.
std::string shell_word(std::string_view word);

/// "1 tensor", "2 tensors".
std::string count_of(uint64_t count, std::string_view noun);

/// "757.3 MB".
std::string byte_count(uint64_t bytes);

/// The number that all of `text` spells, in any locale.
std::optional<int64_t> parse_integer(std::string_view text);
std::optional<double> parse_number(std::string_view text);

std::vector<std::string> split(std::string_view text, char separator);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

/// Without the spaces and line ends around it, and without a byte-order mark.
std::string trimmed(std::string_view text);

/// False if it is empty.
bool is_hexadecimal(std::string_view text);

/// The value of the first of these environment variables that is set and not empty.
std::string environment(std::initializer_list<const char*> names);

/// Whether an environment variable is "1", "true", "yes" or "on", in any case.
bool is_switched_on(const char* name);

std::string lowercase(std::string_view text);
bool contains(std::string_view text, std::string_view part);
bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices);

/// Whether `typed` is `word` but for its case and up to two wrong, missing or extra letters.
bool is_misspelling(std::string_view typed, std::string_view word);

}  // namespace ckavg
