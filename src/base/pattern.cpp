#include "base/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"

namespace ckavg {
namespace {

// Takes ownership of a PCRE2 object. PCRE2 returns null only if memory ran out.
template <typename Object>
std::shared_ptr<Object> owned(Object* object, void (*release)(Object*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

PCRE2_SPTR as_code_units(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

std::string describe_pcre2_error(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Compiles `expression`. Users write their options in ECMAScript's syntax, so these settings follow
// ECMAScript where PCRE2 differs: \u0041 is a character, [^] is any character, and $ matches only
// at the very end.
std::shared_ptr<pcre2_code> compile(const std::string& expression) {
  constexpr uint32_t kOptions = PCRE2_ALT_BSUX | PCRE2_ALLOW_EMPTY_CLASS |
                                PCRE2_MATCH_UNSET_BACKREF | PCRE2_DOLLAR_ENDONLY | PCRE2_NEVER_UTF;
  const auto context = owned(pcre2_compile_context_create(nullptr), pcre2_compile_context_free);
  pcre2_set_newline(context.get(), PCRE2_NEWLINE_ANYCRLF);
  pcre2_set_compile_extra_options(context.get(), PCRE2_EXTRA_BAD_ESCAPE_IS_LITERAL);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(as_code_units(expression), expression.size(), kOptions, &error,
                                   &offset, context.get());
  if (code == nullptr) {
    fail(ErrorKind::usage, "{} is not a regular expression: {}, at offset {}", quote(expression),
         describe_pcre2_error(error), offset);
  }
  return owned(code, pcre2_code_free);
}

pcre2_match_context* limited_context() {
  static const auto context = [] {
    auto made = owned(pcre2_match_context_create(nullptr), pcre2_match_context_free);
    pcre2_set_match_limit(made.get(), static_cast<uint32_t>(limits::kBacktracking.most));
    constexpr uint32_t kHeapKiB = 64 * 1024;
    pcre2_set_heap_limit(made.get(), kHeapKiB);
    return made;
  }();
  return context.get();
}

}  // namespace

struct Pattern::Compiled {
  std::string expression;
  std::shared_ptr<pcre2_code> code;
};

// Steps through the matches in one text, from left to right.
class Pattern::Matches {
 public:
  Matches(const Pattern& pattern, std::string_view text)
      : compiled_(*pattern.compiled_),
        text_(text),
        data_(owned(pcre2_match_data_create_from_pattern(compiled_.code.get(), nullptr),
                    pcre2_match_data_free)),
        offsets_(pcre2_get_ovector_pointer(data_.get())) {
    if (text.size() <= kLongestText) return;
    fail(ErrorKind::unsupported, "{} is too long to match against a pattern: the limit is {} bytes",
         quote(text), kLongestText);
  }

  // Moves to the next match. Returns false if there is none.
  bool next(uint32_t options = 0) {
    const int status = pcre2_match(compiled_.code.get(), as_code_units(text_), text_.size(), end_,
                                   options | after_empty_match_, data_.get(), limited_context());
    if (status == PCRE2_ERROR_NOMATCH) return false;
    if (status < 0) {
      fail(ErrorKind::unsupported, "matching {} against {} went past the limit of {} ({})",
           quote(compiled_.expression), quote(text_), limits::kBacktracking.wording,
           describe_pcre2_error(status));
    }
    previous_end_ = end_;
    end_ = offsets_[1];
    after_empty_match_ = offsets_[0] == end_ ? PCRE2_NOTEMPTY_ATSTART : 0;
    return true;
  }

  // Group 0 is the whole match.
  [[nodiscard]] std::string_view group(size_t number) const {
    if (number >= pcre2_get_ovector_count(data_.get()) || offsets_[2 * number] == PCRE2_UNSET) {
      return {};
    }
    return text_.substr(offsets_[2 * number], offsets_[(2 * number) + 1] - offsets_[2 * number]);
  }

  [[nodiscard]] Groups groups() const {
    Groups all;
    for (size_t i = 1; i < pcre2_get_ovector_count(data_.get()); ++i) all.emplace_back(group(i));
    return all;
  }

  // The text between the previous match and this one.
  [[nodiscard]] std::string_view before() const {
    return text_.substr(previous_end_, offsets_[0] - previous_end_);
  }

  [[nodiscard]] std::string_view after() const { return text_.substr(end_); }

  // Returns `replacement` with this match's groups filled in.
  [[nodiscard]] std::string expand(std::string_view replacement) const {
    const auto digit_at = [&](size_t i) {
      return i < replacement.size() && replacement[i] >= '0' && replacement[i] <= '9';
    };
    std::string expanded;
    for (size_t i = 0; i < replacement.size(); ++i) {
      const std::string_view pair = replacement.substr(i, 2);
      if ((pair[0] == '$' || pair[0] == '\\') && digit_at(i + 1) && pair != "\\0") {
        auto number = static_cast<size_t>(replacement[++i] - '0');
        if (digit_at(i + 1)) number = (10 * number) + static_cast<size_t>(replacement[++i] - '0');
        expanded += group(number);
      } else if (is_one_of(pair, {"$&", "$$", "$`", "$'"})) {
        const char kind = replacement[++i];
        expanded += kind == '&' ? group(0) : kind == '$' ? "$" : kind == '`' ? before() : after();
      } else {
        expanded += replacement[i];
      }
    }
    return expanded;
  }

 private:
  const Compiled& compiled_;
  std::string_view text_;
  std::shared_ptr<pcre2_match_data> data_;
  const PCRE2_SIZE* offsets_;  // The start and the end of each group.
  size_t previous_end_ = 0;
  size_t end_ = 0;
  uint32_t after_empty_match_ = 0;  // Keeps the next match from being the same empty one.
};

Pattern::Pattern(const std::string& expression)
    : compiled_(std::make_shared<Compiled>(Compiled{expression, compile(expression)})) {}

const std::string& Pattern::expression() const { return compiled_->expression; }

size_t Pattern::group_count() const {
  uint32_t count = 0;
  pcre2_pattern_info(compiled_->code.get(), PCRE2_INFO_CAPTURECOUNT, &count);
  return count;
}

std::optional<Pattern::Groups> Pattern::match(std::string_view text) const {
  Matches matches(*this, text);
  if (!matches.next(PCRE2_ANCHORED | PCRE2_ENDANCHORED)) return std::nullopt;
  return matches.groups();
}

std::vector<Pattern::Groups> Pattern::find_all(std::string_view text) const {
  std::vector<Groups> found;
  for (Matches matches(*this, text); matches.next();) found.push_back(matches.groups());
  return found;
}

std::string Pattern::replace(std::string_view text, std::string_view replacement) const {
  std::string replaced;
  Matches matches(*this, text);
  while (matches.next()) replaced.append(matches.before()).append(matches.expand(replacement));
  return replaced.append(matches.after());
}

bool Pattern::occurs_in(std::string_view text) const { return Matches(*this, text).next(); }

}  // namespace ckavg
