#include "select/name_fields.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "base/text.h"
#include "frameworks/conventions.h"
#include "frameworks/metric_names.h"

namespace ckavg {
namespace {

using Role = Field::Role;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_letter(char c) { return is_lower(c) || is_upper(c) || (c & 0x80) != 0; }

Role role_of(std::string_view word) {
  // A long label also counts at the end of another word, as in "globalstep".
  if (word.ends_with("epoch") || is_one_of(word, {"epochs", "ep", "epo", "e", "round"})) {
    return Role::epoch;
  }
  if (word.ends_with("step") || word.ends_with("steps") ||
      is_one_of(word, {"iter", "iters", "iteration", "iterations", "it", "itr", "batch", "batches",
                       "ba", "update", "updates", "upd", "tokens", "samples", "kimg", "episode"})) {
    return Role::step;
  }
  if (is_one_of(word, {"rank", "shard", "of", "consolidated", "mp", "tp", "pp", "dp", "gpu",
                       "worker", "node", "proc", "process"})) {
    return Role::rank;
  }
  if (is_one_of(word, {"fold", "kfold", "cv", "split", "seed", "trial", "run", "exp", "version",
                       "v", "part", "task", "client", "member", "replica"})) {
    return Role::identity;
  }
  if (is_one_of(word, {"lr", "wd", "bs", "size", "dropout", "alpha", "beta", "gamma", "lambda",
                       "temp", "momentum", "dim", "layers"})) {
    return Role::setting;
  }
  return Role::unknown;
}

bool is_progress(Role role) { return role == Role::epoch || role == Role::step; }

bool is_marker_word(std::string_view word) {
  return is_one_of(word, {"best", "last", "latest", "newest", "final", "current", "interrupted"});
}

bool is_generic_word(std::string_view word) {
  return is_one_of(word, {"checkpoint", "checkpoints", "ckpt", "chkpt", "ckp", "snapshot", "model",
                          "weights", "net", "state", "dict", "save", "saved", "global", "at", "t"});
}

struct Token {
  std::string_view spelling;
  std::string word;            // In lower case. Empty for a number.
  std::string_view separator;  // The characters between the previous token and this token.
  double value = 0;
  bool is_whole = true;
  bool is_used = false;  // A word that names a metric, or labels the number before it.

  [[nodiscard]] bool is_number() const { return word.empty(); }
};

size_t skip_digits(std::string_view text, size_t at) {
  while (at < text.size() && is_digit(text[at])) ++at;
  return at;
}

// Reads "12", "0.93", "1e-4" or "1.5M". In "2024.01.05" the dots only separate.
Token read_number(std::string_view text, size_t start) {
  const auto is_dot_and_digit = [&](size_t at) {
    return at + 1 < text.size() && text[at] == '.' && is_digit(text[at + 1]);
  };
  const size_t whole_end = skip_digits(text, start);
  size_t end = whole_end;
  const bool follows_number = start > 1 && text[start - 1] == '.' && is_digit(text[start - 2]);
  if (is_dot_and_digit(end) && !follows_number && !is_dot_and_digit(skip_digits(text, end + 1))) {
    end = skip_digits(text, end + 1);
  }
  if (const std::string_view rest = text.substr(end);
      (rest.starts_with("e-") || rest.starts_with("e+")) && rest.size() > 2 && is_digit(rest[2])) {
    end = skip_digits(text, end + 2);
  }
  Token token{.value = parse_number(text.substr(start, end - start)).value_or(0),
              .is_whole = end == whole_end};
  const bool has_one_letter =
      end < text.size() && (end + 1 == text.size() || !is_letter(text[end + 1]));
  const size_t unit =
      has_one_letter ? std::string_view("kKmMbB").find(text[end]) : std::string_view::npos;
  // In "e3b200" the b labels the next number.
  if (unit != std::string_view::npos && skip_digits(text, end + 1) == end + 1) {
    token.value = std::round(token.value * (unit < 2 ? 1e3 : unit < 4 ? 1e6 : 1e9));
    token.is_whole = true;
    ++end;
  }
  token.spelling = text.substr(start, end - start);
  return token;
}

Token read_word(std::string_view text, size_t start) {
  size_t end = start + 1;
  while (end < text.size() && is_letter(text[end])) {
    // "bestModel" is two words, but "mAP" and "mIoU" are one each.
    const bool starts_word = end > start + 1 && is_lower(text[end - 1]) && is_upper(text[end]) &&
                             end + 1 < text.size() && is_lower(text[end + 1]);
    if (starts_word) break;
    ++end;
  }
  const std::string_view spelling = text.substr(start, end - start);
  return {.spelling = spelling, .word = lowercase(spelling)};
}

// Returns whether `text` starts with an ordinal. The "2nd" of "epoch_2nd_00007" names a stage of
// training, so it is read as a word.
bool starts_with_ordinal(std::string_view text) {
  return text.size() >= 3 && is_one_of(text.substr(1, 2), {"st", "nd", "rd", "th"}) &&
         (text.size() == 3 || !is_letter(text[3]));
}

// Returns whether `digits` belongs to the metric's name, as in "f1=0.9" and "top5_0.93".
bool extends_metric(const Token& word, const Token& digits, const Token& score) {
  if (word.is_number() || !digits.is_number() || !digits.separator.empty() || !score.is_number()) {
    return false;
  }
  const bool is_metric =
      is_metric_word(word.word) || is_metric_word(word.word + std::string(digits.spelling));
  return digits.is_whole && (score.separator.starts_with('=') || (is_metric && !score.is_whole));
}

std::vector<Token> tokenise(std::string_view text) {
  std::vector<Token> tokens;
  for (size_t at = 0, last_end = 0; at < text.size();) {
    if (!is_digit(text[at]) && !is_letter(text[at])) {
      ++at;
      continue;
    }
    const bool is_number = is_digit(text[at]) && !starts_with_ordinal(text.substr(at));
    Token token = is_number ? read_number(text, at) : read_word(text, at);
    token.separator = text.substr(last_end, at - last_end);
    last_end = at += token.spelling.size();
    if (!tokens.empty() && is_one_of(token.word, {"nan", "inf"})) {
      token.word.clear();
      token.value = std::numeric_limits<double>::quiet_NaN();
      token.is_whole = false;
    }
    if (token.separator.size() > 1 && token.separator.ends_with('-')) token.value = -token.value;
    if (tokens.size() > 1 && extends_metric(tokens[tokens.size() - 2], tokens.back(), token)) {
      const std::string_view digits = tokens.back().spelling;
      tokens.pop_back();
      Token& word = tokens.back();
      word.spelling = {word.spelling.data(), word.spelling.size() + digits.size()};
      if (!is_metric_word(word.word)) word.word += digits;
    }
    tokens.push_back(std::move(token));
  }
  return tokens;
}

class Splitter {
 public:
  explicit Splitter(std::string_view name) : tokens_(tokenise(take_suffix(name))) {}

  NameFields run() && {
    std::vector<std::optional<Field>> fields(tokens_.size());
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (tokens_[i].is_number() && !take_score(i)) fields[i] = field_at(i);
    }
    for (size_t i = 0; i < tokens_.size(); ++i) {
      if (fields[i]) {
        result_.shape += "# ";
        result_.fields.push_back(*fields[i]);
      } else if (!tokens_[i].is_number()) {
        add_word(i);
      }
    }
    result_.shape += result_.suffix;
    return std::move(result_);
  }

 private:
  std::string_view take_suffix(std::string_view name) {
    for (size_t dot = name.rfind('.'); dot != std::string_view::npos; dot = name.rfind('.')) {
      const std::string part = lowercase(name.substr(dot));
      if (is_one_of(part, {".tmp", ".temp", ".part", ".partial", ".incomplete", ".crdownload"})) {
        result_.says_temporary = true;
      } else if (!is_checkpoint_suffix(part) && !is_data_suffix(part) &&
                 !is_one_of(part, {".tar", ".bin", ".pkl", ".zip"})) {
        break;
      }
      result_.suffix.insert(0, part);
      name = name.substr(0, dot);
    }
    return name;
  }

  [[nodiscard]] const Token* word_at(size_t i) const {
    return i < tokens_.size() && !tokens_[i].is_number() && !tokens_[i].is_used ? &tokens_[i]
                                                                                : nullptr;
  }

  // Records the number at token `i` as a score, and returns true, if a metric's name or an unknown
  // "key=" precedes it.
  bool take_score(size_t i) {
    const Token* label = word_at(i - 1);
    if (label == nullptr) return false;
    const Token& number = tokens_[i];
    const bool has_key = number.separator.starts_with('=');
    // "val_loss_epoch=0.2" is what a metric is called when it is logged at each epoch's end.
    const bool is_logged = has_key && !number.is_whole && word_at(i - 2) != nullptr &&
                           is_metric_word(tokens_[i - 2].word);
    const bool is_unknown_key =
        has_key && !number.is_whole && role_of(label->word) == Role::unknown;
    if (!is_metric_word(label->word) && !is_logged && !is_unknown_key) return false;

    size_t first = i - 1;
    const auto is_part_of_name = [&](size_t before) {
      const Token* word = word_at(before);
      const std::string_view joint = tokens_[before + 1].separator;
      if (word == nullptr || is_marker_word(word->word) || is_generic_word(word->word))
        return false;
      return qualifies_metric(word->word) || is_metric_word(word->word) ||
             (has_key && joint != "-");
    };
    while (is_part_of_name(first - 1)) --first;
    for (size_t j = first; j < i; ++j) tokens_[j].is_used = true;
    const std::string metric(tokens_[first].spelling.begin(), label->spelling.end());
    result_.scores[metric] = number.value;
    if (number.separator.empty()) result_.attached_scores.insert(metric);
    if (number.separator == "-") result_.dashed_scores.insert(metric);
    return true;
  }

  Field field_at(size_t i) {
    const Token& number = tokens_[i];
    Field field{.value = number.value, .is_whole = number.is_whole};
    const Token* before = word_at(i - 1);
    if (before != nullptr && !is_generic_word(before->word) && !is_marker_word(before->word)) {
      field.label = before->word;
      field.role = role_of(before->word);
      field.is_attached = number.separator.empty();
    }
    // The label may follow the number, as in "3epoch" and "500_steps", unless that word labels the
    // next number.
    const Token* after = word_at(i + 1);
    if (field.role == Role::unknown && after != nullptr && after->word == "of")
      field.role = Role::rank;
    if (field.role != Role::unknown || after == nullptr || !is_progress(role_of(after->word))) {
      return field;
    }
    const Token* next =
        i + 2 < tokens_.size() && tokens_[i + 2].is_number() ? &tokens_[i + 2] : nullptr;
    if (next == nullptr ||
        (after->separator.empty() && !next->separator.empty() && !field.is_attached)) {
      field.role = role_of(after->word);
      tokens_[i + 1].is_used = true;
      result_.shape += after->word + ' ';
    }
    return field;
  }

  void add_word(size_t i) {
    if (tokens_[i].is_used) return;
    const std::string& word = tokens_[i].word;
    if (is_marker_word(word)) {
      result_.has_marker_word = true;
      result_.says_best = result_.says_best || word == "best";
      return;
    }
    result_.shape += word + ' ';
    const bool labels_number = i + 1 < tokens_.size() && tokens_[i + 1].is_number();
    if (is_one_of(word, {"avg", "ave", "average", "averaged", "soup"})) result_.says_average = true;
    if (word == "tmp" || (word == "temp" && !labels_number)) result_.says_temporary = true;
    // Such words do not define a series: "best_val_loss.pt" and "best_epoch.pt" belong to whichever
    // series is in their folder.
    const bool is_common = is_generic_word(word) || is_metric_word(word) ||
                           qualifies_metric(word) || is_progress(role_of(word));
    if (!is_common) result_.words.insert(word);
  }

  NameFields result_;
  std::vector<Token> tokens_;
};

}  // namespace

NameFields split_name(std::string_view name) { return Splitter(name).run(); }

}  // namespace ckavg
