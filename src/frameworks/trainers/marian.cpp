// Marian saves model.iter5000.npz, with its settings in the array "special:model.yml". model.npz is
// the latest, and model.npz.best-bleu.npz and the like are copies from validations. The scores are
// only in its log, which by custom is in the run's folder:
//
//   [2024-05-01 12:00:00] [valid] Ep. 2 : Up. 5000 : bleu : 27.1 : new best

#include <cmath>

#include "base/pattern.h"
#include "base/text.h"
#include "codec/json.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

bool is_marian(const Evidence& evidence) {
  return evidence.format == "npz" && evidence.has("special:model.yml");
}

// Sets the directions of the metrics whose names do not imply one.
void read_marian(const Evidence& /*evidence*/, Facts& facts) {
  for (const char* loss : {"cross-entropy", "ce-mean", "ce-mean-words", "ce-sum"}) {
    facts.directions[loss] = Direction::minimize;
  }
  facts.directions["translation"] = Direction::maximize;
}

// After a resume a step is validated again, and the later line counts.
MetricsByNumber read_marian_metrics(const fs::path& run) {
  static const Pattern score(R"(\[valid\] Ep\. \S+ : Up\. (\d+) : (\S+) : (\S+) :)");
  MetricsByNumber metrics;
  for (const std::string& name : list_folder(run)) {
    if (!lowercase(name).ends_with(".log") || !is_file(run / name)) continue;
    for (const std::string& line :
         split(without_byte_order_mark(read_small_file(run / name)), '\n')) {
      if (!contains(line, "[valid] Ep.")) continue;
      for (const Pattern::Groups& found : score.find_all(line.substr(0, 300))) {
        const std::optional<int64_t> update = parse_integer(found[0]);
        const std::optional<double> value = parse_number(found[2]);
        if (update && value && std::isfinite(*value)) metrics[*update][found[1]] = *value;
      }
    }
  }
  return metrics;
}

}  // namespace

extern const Profile kMarian = {
    .name = "marian",
    .recognises = is_marian,
    .read = read_marian,
    .names = {{numbered, R"(.*\.iter(\d+)\.npz)", {step}},
              {ordinary, R"(model\.npz|.*\.npz\..*|.*\.(log|yml|spm))", {}}},
    .read_metrics = read_marian_metrics};

}  // namespace ckavg
