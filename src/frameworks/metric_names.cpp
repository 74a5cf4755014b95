#include "frameworks/metric_names.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"

namespace ckavg {
namespace {

bool is_lower_better(std::string_view word) {
  return is_one_of(word,
                   {"loss", "logloss", "valloss", "vloss", "ppl",   "perplexity", "wer", "cer",
                    "ter",  "uer",     "eer",     "err",   "error", "nll",        "mse", "mae",
                    "rmse", "mape",    "fid",     "lpips", "bpb",   "bpc"});
}

bool is_higher_better(std::string_view word) {
  return word.starts_with("rouge") ||
         is_one_of(word,
                   {"acc",       "valacc",      "accuracy", "bleu",       "sacrebleu", "chrf",
                    "f1",        "top1",        "top5",     "auc",        "auroc",     "map",
                    "precision", "recall",      "iou",      "miou",       "dice",      "comet",
                    "meteor",    "reward",      "psnr",     "ssim",       "pearson",   "spearman",
                    "spearmanr", "correlation", "match",    "likelihood", "fitness",   "ndcg",
                    "mrr"});
}

// Splits a name into runs of letters. Digits end a word and are dropped, as in "bleu4", except in
// "f1", "top1" and "top5".
std::vector<std::string> words_of(std::string_view metric) {
  std::vector<std::string> words(1);
  for (const char c : lowercase(metric)) {
    const bool is_letter = c >= 'a' && c <= 'z';
    if (is_letter || is_higher_better(words.back() + c)) words.back() += c;
    if (!is_letter) words.emplace_back();
  }
  return words;
}

// Returns the words and numbers of a name, with "valid", "eval" and the like normalised to "val".
// Drops "epoch": loggers add that word in several ways to a value taken over a whole epoch, and
// users leave it out.
std::set<std::string> terms_of(std::string_view metric) {
  std::set<std::string> terms;
  std::string term;
  for (const char c : lowercase(metric) + ' ') {
    if ((c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || (c & 0x80) != 0) {
      term += c;
      continue;
    }
    if (is_one_of(term, {"valid", "validation", "eval", "evaluation", "dev"})) term = "val";
    if (term == "training") term = "train";
    if (!term.empty() && term != "epoch") terms.insert(term);
    term.clear();
  }
  return terms;
}

}  // namespace

bool names_metric(std::string_view name) {
  const std::vector<std::string> words = words_of(name);
  const auto is_setting = [](const std::string& word) {
    return is_one_of(word, {"scale", "weight", "coef", "threshold", "time"});
  };
  return std::ranges::any_of(words, is_metric_word) && std::ranges::none_of(words, is_setting) &&
         !names_best_so_far(name);
}

bool names_best_so_far(std::string_view name) {
  return std::ranges::any_of(words_of(name), [](const std::string& word) {
    return word.starts_with("best") || is_one_of(word, {"min", "max", "lowest", "highest"});
  });
}

bool is_held_out_metric(std::string_view metric) {
  const std::set<std::string> terms = terms_of(metric);
  // "val_loss_step" is the loss of one batch.
  return (terms.contains("val") || terms.contains("test")) && !terms.contains("step") &&
         !terms.contains("iterations");
}

bool is_training_metric(std::string_view metric) {
  const std::set<std::string> terms = terms_of(metric);
  return (terms.contains("train") && names_metric(metric)) ||
         terms == std::set<std::string>{"loss"};
}

bool are_one_metric(std::string_view a, std::string_view b) { return terms_of(a) == terms_of(b); }

std::optional<int> closeness_of_metric(std::string_view wanted, std::string_view logged) {
  if (wanted == logged) return 0;
  const std::set<std::string> own = terms_of(wanted);
  const std::set<std::string> terms = terms_of(logged);
  if (own.empty()) return std::nullopt;
  if (own == terms) return 1;
  const bool has_split = own.contains("val") || own.contains("test") || own.contains("train");
  for (int closeness = 2; const char* split : {"val", "test", "train"}) {
    std::set<std::string> with_split = own;
    with_split.insert(split);
    if (!has_split && with_split == terms) return closeness;
    ++closeness;
  }
  // The part before a slash may be a folder or a section, unless it says which data is meant.
  const size_t slash = logged.find('/');
  if (slash == std::string_view::npos) return std::nullopt;
  const std::set<std::string> section = terms_of(logged.substr(0, slash));
  if (has_split && section.contains("train") != own.contains("train") && section.size() == 1 &&
      (section.contains("train") || section.contains("val"))) {
    return std::nullopt;
  }
  const std::optional<int> inner = closeness_of_metric(wanted, logged.substr(slash + 1));
  return inner ? std::optional(*inner + (section.contains("val") ? 5 : 10)) : std::nullopt;
}

std::optional<Direction> direction_by_name(std::string_view metric) {
  bool lower = false;
  bool higher = false;
  bool negated = false;
  for (const std::string& word : words_of(metric)) {
    if (is_one_of(word, {"inv", "inverse", "minus", "reduction", "improvement", "drop", "gain",
                         "gap", "delta", "diff", "std", "var"})) {
      return std::nullopt;
    }
    lower = lower || is_lower_better(word);
    higher = higher || is_higher_better(word);
    negated = negated || is_one_of(word, {"neg", "negative"});
  }
  // "neg_acc" may as well be the accuracy on the negative class, and "neg_loss" the loss on it.
  // Only scikit-learn's spellings and the likelihood are clear.
  const std::string name = lowercase(metric);
  const bool is_clear =
      contains(name, "log") || contains(name, "mean") || contains(name, "likelihood");
  if (lower == higher || (negated && !is_clear)) return std::nullopt;
  return lower != negated ? Direction::minimize : Direction::maximize;
}

bool is_metric_word(std::string_view word) {
  return is_lower_better(word) || is_higher_better(word) || is_one_of(word, {"score", "metric"});
}

bool qualifies_metric(std::string_view word) {
  return is_one_of(
      word, {"val", "valid", "validation", "eval", "dev", "test", "train", "tune", "avg", "average",
             "mean", "total", "neg", "negative", "log", "macro", "micro"});
}

}  // namespace ckavg
