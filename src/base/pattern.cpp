#include "base/pattern.h"

#include <locale>
#include <mutex>
#include <regex>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

std::string bounded(std::string_view text) {
  if (text.size() > Pattern::kLongestText) {
    fail(ErrorKind::unsupported, "{} is too long to match against a pattern: the limit is {} bytes",
         quote(text), Pattern::kLongestText);
  }
  return std::string(text);
}

// libstdc++ fills a table in the locale as expressions use it, with no lock.
// Once it is full, threads only read it.
void fill_locale_table() {
  const std::locale locale;
  const auto& characters = std::use_facet<std::ctype<char>>(locale);
  for (int c = 1; c < 256; ++c) (void)characters.narrow(static_cast<char>(c), '\0');
}

Pattern::Groups groups_of(const std::smatch& match) { return {match.begin() + 1, match.end()}; }

}  // namespace

struct Pattern::Compiled {
  std::regex regex;
};

Pattern::Pattern(const std::string& expression) {
  static std::once_flag filled;
  std::call_once(filled, fill_locale_table);
  try {
    compiled_ = std::make_shared<Compiled>(Compiled{std::regex(expression)});
  } catch (const std::regex_error& error) {
    fail(ErrorKind::usage, "{} is not a regular expression: {}", quote(expression), error.what());
  }
}

size_t Pattern::group_count() const { return compiled_->regex.mark_count(); }

std::optional<Pattern::Groups> Pattern::match(std::string_view text) const {
  const std::string subject = bounded(text);
  std::smatch match;
  if (!std::regex_match(subject, match, compiled_->regex)) return std::nullopt;
  return groups_of(match);
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string format(replacement);
  for (size_t i = 0; i + 1 < format.size(); ++i) {
    if (format[i] == '\\' && format[i + 1] >= '1' && format[i + 1] <= '9') format[i] = '$';
  }
  return std::regex_replace(bounded(text), compiled_->regex, format);
}

std::vector<Pattern::Groups> Pattern::find_all(std::string_view text) const {
  const std::string subject = bounded(text);
  std::vector<Groups> found;
  for (std::sregex_iterator match(subject.begin(), subject.end(), compiled_->regex), end;
       match != end; ++match) {
    found.push_back(groups_of(*match));
  }
  return found;
}

}  // namespace ckavg
