#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace ckavg {

/// A cache of scores that persists between searches, in a JSON file:
///
///   {"version": 1, "scores": {scorer: {candidate: score}}}
///
/// Both keys are opaque text. If the path or the scorer's name is empty, the cache is disabled.
class ScoreStore {
 public:
  ScoreStore(std::filesystem::path file, const std::string& scorer);

  [[nodiscard]] std::optional<double> find(const std::string& candidate) const;

  /// The score is on the disk when this returns.
  void add(const std::string& candidate, double score);

  using Scores = std::map<std::string, std::map<std::string, double>>;
  static Scores parse(std::string_view text);

 private:
  void load();

  std::filesystem::path file_;
  std::string scorer_;
  Scores scores_;
};

}  // namespace ckavg
