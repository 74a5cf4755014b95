// Sockeye 3 saves bare state dicts as params.00003, and params.best is a link to one. The file
// "metrics" has a line for each, with tabs between its fields:
//
//   3   epoch=1   perplexity-train=9.5   perplexity-val=11.2   bleu-val=0.27

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

bool is_sockeye(const Evidence& evidence) {
  static const Pattern names(R"(params\.(\d{5,}|best))");
  return names.match(evidence.name) && is_file(evidence.path.parent_path() / "metrics");
}

// args.yaml says which metric the run was told to rank by.
void read_sockeye(const Evidence& evidence, Facts& facts) {
  const fs::path arguments = evidence.path.parent_path() / "args.yaml";
  if (!is_file(arguments)) return;
  if (const auto metric = text_at(read_yaml_mapping(arguments), "optimized_metric")) {
    facts.monitored = {*metric + "-val"};
  }
}

MetricsByNumber read_sockeye_metrics(const fs::path& run) {
  const fs::path file = run / "metrics";
  MetricsByNumber metrics;
  for (const std::string& line : split(without_byte_order_mark(read_small_file(file)), '\n')) {
    if (trimmed(line).empty()) continue;
    const std::vector<std::string> fields = split(trimmed(line), '\t');
    const std::optional<int64_t> number = parse_integer(fields.front());
    if (!number || metrics.contains(*number)) {
      fail(ErrorKind::corrupt, "{} should have one line for each checkpoint's number, but has {}",
           quote(file.native()), quote(line));
    }
    std::map<std::string, double>& own = metrics[*number];
    for (const std::string& field : fields) {
      const std::string name = field.substr(0, field.find('='));
      const std::optional<double> value = parse_number(field.substr(field.find('=') + 1));
      const bool is_score = name.ends_with("-val") || name.ends_with("-train");
      if (is_score && value && std::isfinite(*value)) own[name] = *value;
    }
  }
  return metrics;
}

}  // namespace

// Sockeye's number counts checkpoints, and is treated as the epoch.
extern const Profile kSockeye = {
    .name = "sockeye",
    .recognises = is_sockeye,
    .read = read_sockeye,
    .names = {{numbered, R"(params\.(\d{5,}))", {epoch}},
              {ordinary, R"(params\.best|data\.info|vocab\..*|log.*)", {}}},
    .read_metrics = read_sockeye_metrics};

}  // namespace ckavg
