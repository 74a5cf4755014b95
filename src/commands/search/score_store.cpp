#include "commands/search/score_store.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "codec/json.h"
#include "store/files.h"

namespace ckavg {

// Keys are made printable, since JSON could not hold every byte of a path.
ScoreStore::ScoreStore(std::filesystem::path file, const std::string& scorer)
    : file_(scorer.empty() ? std::filesystem::path() : std::move(file)),
      scorer_(printable(scorer)) {
  load();
}

ScoreStore::Scores ScoreStore::parse(std::string_view text) {
  const Json stored = parse_json(text);
  if (integer_at(stored, "version") > 1) {
    fail(ErrorKind::unsupported,
         "a newer ckavg wrote these scores. Name another file with --scores");
  }
  try {
    if (integer_at(stored, "version") == 1) return stored.at("scores").get<Scores>();
  } catch (const Json::exception&) {  // NOLINT(bugprone-empty-catch): it is reported below.
  }
  fail(ErrorKind::corrupt, "it is not a file of ckavg's scores. Name another with --scores");
}

void ScoreStore::load() {
  if (file_.empty() || status_of(file_).kind == Status::Kind::absent) return;
  scores_ = in_file(file_.native(), [&] { return parse(read_small_file(file_)); });
}

std::optional<double> ScoreStore::find(const std::string& candidate) const {
  const auto scorer = scores_.find(scorer_);
  if (scorer == scores_.end()) return std::nullopt;
  const auto score = scorer->second.find(printable(candidate));
  return score == scorer->second.end() ? std::nullopt : std::optional(score->second);
}

void ScoreStore::add(const std::string& candidate, double score) {
  if (file_.empty()) return;
  // Another search may be adding scores to the same file, so reload and retry on a conflict.
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    const Snapshot seen = snapshot_of(file_);
    load();
    scores_[scorer_][printable(candidate)] = score;
    const std::string text = to_text({{"version", 1}, {"scores", scores_}}, 1) + '\n';
    if (write_small_file(file_, text, seen, true)) return;
  }
  fail_as_contended(file_);
}

}  // namespace ckavg
