// WeNet saves bare state dicts as epoch_3.pt or step_500.pt, and older releases as 3.pt. Beside
// each is a YAML file of the same name, with the step and the loss on the validation set. With
// DeepSpeed, the checkpoint is a folder of that name. final.pt is a link to the last.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/pattern.h"
#include "base/text.h"
#include "codec/yaml.h"
#include "frameworks/conventions.h"
#include "frameworks/profile.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;
using enum Name::Kind;
using enum NameRule::Group;

fs::path notes_of(const Evidence& evidence) {
  return absolute_normal(evidence.path).replace_extension(".yaml");
}

// Checks the YAML file's content, since other scripts also keep a config beside each checkpoint.
bool is_wenet(const Evidence& evidence) {
  static const Pattern names(R"((epoch_|step_)\d+(\.pt)?|\d+\.pt|init\.pt)");
  if (!names.match(evidence.name) || !is_file(notes_of(evidence))) return false;
  const std::string notes = without_byte_order_mark(read_small_file(notes_of(evidence)));
  return contains(notes, "loss_dict:") || contains(notes, "cv_loss:");
}

void read_wenet(const Evidence& evidence, Facts& facts) {
  const Json notes = read_yaml_mapping(notes_of(evidence));
  facts.step = integer_at(notes, "step");
  facts.epoch = integer_at(notes, "epoch");
  for (const auto& [name, value] : at_path(notes, "loss_dict").items()) {
    if (const auto score = stored_number(value, "")) facts.metrics[name] = *score;
  }
  facts.monitor("loss", stored_number(notes, "cv_loss"));
}

// Each save writes its YAML file with the loss, even if that is NaN.
std::string missing_wenet_part(const fs::path& checkpoint) {
  static const Pattern loss(R"((^|\s)['"]?(cv_)?loss['"]?: *\S)");
  const fs::path notes = absolute_normal(checkpoint).replace_extension(".yaml");
  const std::vector<std::string> lines =
      split(is_file(notes) ? without_byte_order_mark(read_small_file(notes)) : "", '\n');
  const auto has_loss = [](const std::string& line) {
    return loss.occurs_in(line.substr(0, 1000));
  };
  return std::ranges::any_of(lines, has_loss) ? "" : "the loss in " + notes.filename().native();
}

}  // namespace

extern const Profile kWeNet = {.name = "wenet",
                               .recognises = is_wenet,
                               .read = read_wenet,
                               .names = {{numbered, R"((?:epoch_)?(\d+)(?:\.pt)?)", {epoch}},
                                         {numbered, R"(step_(\d+)(?:\.pt)?)", {step}},
                                         {average, R"(avg_?\d+.*\.pt)", {}},
                                         {ordinary, R"(.*\.yaml|(init|final)(\.pt)?)", {}}},
                               .missing_part = missing_wenet_part};

}  // namespace ckavg
