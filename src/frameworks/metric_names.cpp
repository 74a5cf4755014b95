#include "frameworks/metric_names.h"

#include <algorithm>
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

// Runs of letters. Digits part them, as in "bleu4", except in "f1", "top1" and "top5".
std::vector<std::string> words_of(std::string_view metric) {
  std::vector<std::string> words(1);
  for (const char c : lowercase(metric)) {
    const bool is_letter = c >= 'a' && c <= 'z';
    if (is_letter || is_higher_better(words.back() + c)) words.back() += c;
    if (!is_letter) words.emplace_back();
  }
  return words;
}

}  // namespace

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
