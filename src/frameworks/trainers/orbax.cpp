// Orbax's CheckpointManager saves each step as a folder called [PREFIX_]STEP. It stores the scores
// that the user passes, but neither which of them counts nor in which direction.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"
#include "formats/jax/drivers.h"
#include "frameworks/metric_names.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

using enum Name::Kind;
using enum NameRule::Group;

constexpr const char* kOrbaxStepName = R"((?:.*_)?(\d+))";

std::optional<int64_t> orbax_step_in(const std::string& name) {
  static const Pattern step_name(kOrbaxStepName);
  const std::optional<Pattern::Groups> groups = step_name.match(name);
  return groups ? parse_integer(groups->front()) : std::nullopt;
}

// Returns the steps of the run that holds `checkpoint`, other than that one, nearest first.
std::vector<std::filesystem::path> orbax_neighbours(const std::filesystem::path& checkpoint,
                                                    int64_t own, bool only_earlier) {
  constexpr size_t kMost = 3;
  const std::filesystem::path run = absolute_normal(checkpoint).parent_path();
  std::multimap<int64_t, std::filesystem::path> by_distance;
  for (const std::string& name : list_folder(run)) {
    const std::optional<int64_t> other = orbax_step_in(name);
    if (other && (only_earlier ? *other < own : *other != own))
      by_distance.emplace(std::abs(own - *other), run / name);
  }
  std::vector<std::filesystem::path> nearest;
  for (auto next = by_distance.begin(); next != by_distance.end() && nearest.size() < kMost; ++next)
    nearest.push_back(next->second);
  return nearest;
}

// On Google Cloud Storage a step has its final name from the start, and only the commit file marks
// it as finished. On a disk, releases before 0.12.3 write no such file. So its absence counts only
// if other steps have it, which also admits an old run that was copied from a disk to a bucket.
std::string missing_from_orbax(const std::filesystem::path& checkpoint) {
  const std::optional<int64_t> own = orbax_step_in(base_name(checkpoint));
  if (!own || is_file(checkpoint / jax::kCommitFile)) return "";
  const Json step_file = read_json_if_sound(checkpoint / jax::kStepFile);
  const bool is_on_gcs = lowercase(checkpoint.native()).starts_with("gs:");
  const bool is_uncommitted =
      step_file.contains("commit_timestamp_nsecs") && step_file["commit_timestamp_nsecs"].is_null();
  const std::vector<std::filesystem::path> others = orbax_neighbours(checkpoint, *own, !is_on_gcs);
  const bool is_expected = std::ranges::any_of(
      others, [](const auto& other) { return is_file(other / jax::kCommitFile); });
  return is_uncommitted || is_expected || (is_on_gcs && others.empty()) ? jax::kCommitFile : "";
}

// The keys of nested scores are joined by slashes, as in "eval/loss".
void add_orbax_scores(const Json& table, const std::string& prefix, Facts& facts) {
  for (const auto& [name, value] : table.items()) {
    if (value.is_object()) add_orbax_scores(value, prefix + name + '/', facts);
    if (value.is_number() && !is_one_of(name, {"step", "epoch"}))
      facts.metrics[prefix + name] = value.get<double>();
    // Python's json module writes a bare NaN, which is read as null.
    if (value.is_null()) facts.metrics[prefix + name] = std::numeric_limits<double>::quiet_NaN();
  }
}

bool is_orbax(const Evidence& evidence) { return evidence.format == "orbax"; }

void read_orbax(const Evidence& evidence, Facts& facts) {
  if (const std::optional<int64_t> named = orbax_step_in(evidence.name)) facts.step = named;
  facts.metrics.clear();
  if (const Json& scores = at_path(evidence.state, "metrics"); scores.is_object())
    add_orbax_scores(scores, "", facts);
  // Users pass other numbers with the scores, such as the learning rate.
  for (const auto& [name, value] : facts.metrics) {
    if (direction_by_name(name)) facts.monitored.insert(name);
  }
  facts.is_unfinished = !missing_from_orbax(evidence.path).empty();
}

}  // namespace

extern const Profile kOrbax = {.name = "orbax",
                               .recognises = is_orbax,
                               .read = read_orbax,
                               .names = {{temporary, R"(.*\.orbax-checkpoint-tmp(-\d+)?)", {}},
                                         {ordinary, "metadata|descriptor", {}},
                                         {numbered, R"((\d+))", {step}}},
                               .missing_part = missing_from_orbax};

}  // namespace ckavg
