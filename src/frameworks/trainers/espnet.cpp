// ESPnet keeps its metrics beside the checkpoints. Version 2 saves bare state dicts as 3epoch.pth,
// and the metrics in checkpoint.pth. Version 1 saves snapshot.ep.3, and the metrics in "log".

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"
#include "formats/open.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

bool is_espnet(const Evidence& evidence) {
  if (evidence.has("reporter")) return true;
  const fs::path run = evidence.path.parent_path();
  if (evidence.name.ends_with("epoch.pth")) return is_file(run / "checkpoint.pth");
  return evidence.name.starts_with("snapshot.") &&
         (evidence.has("trainer") || is_file(run / "log"));
}

// reporter.stats[epoch]["valid"]["acc"]
MetricsByNumber read_reporter(const fs::path& file) {
  const Metadata metadata = read_metadata(file);
  MetricsByNumber metrics;
  for (const auto& [key, phases] : at_path(*metadata.state, "reporter/stats").items()) {
    const std::optional<int64_t> number = parse_integer(key);
    for (const auto& [phase, values] : phases.items()) {
      for (const auto& [name, value] : values.items()) {
        if (number && number_at(value, ""))
          metrics[*number][phase + '.' + name] = value.get<double>();
      }
    }
  }
  return metrics;
}

// [{"epoch": 1, "validation/main/acc": 0.9}]
MetricsByNumber read_espnet_log(const fs::path& file) {
  constexpr std::string_view kPrefix = "validation/main/";
  MetricsByNumber metrics;
  for (const Json& event :
       in_file(file.native(), [&] { return parse_json(read_small_file(file)); })) {
    const std::optional<int64_t> number = integer_at(event, "epoch");
    for (const auto& [name, value] : event.items()) {
      if (!number || !name.starts_with(kPrefix) || !value.is_number()) continue;
      metrics[*number]["valid." + name.substr(kPrefix.size())] = value.get<double>();
    }
  }
  return metrics;
}

MetricsByNumber read_espnet_metrics(const fs::path& run) {
  if (is_file(run / "checkpoint.pth")) return read_reporter(run / "checkpoint.pth");
  return is_file(run / "log") ? read_espnet_log(run / "log") : MetricsByNumber();
}

}  // namespace

extern const Profile kEspnet = {
    .name = "espnet",
    .recognises = is_espnet,
    // The latest and the best are links to numbered files, or the same weights without the rest.
    .names = {{numbered, R"((\d+)epoch\.pth)", {epoch}},
              {numbered, R"(snapshot\.ep\.(\d+))", {epoch}},
              {numbered, R"(snapshot\.iter\.(\d+))", {step}},
              {ordinary,
               R"((checkpoint|latest|\w+\.\w+\.best)\.pth|model\.\w+\.best|train(\.\d+)?\.log)",
               {}}},
    .read_metrics = read_espnet_metrics};

}  // namespace ckavg
