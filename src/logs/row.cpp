#include "logs/row.h"

#include <cmath>
#include <limits>

#include "base/text.h"

namespace ckavg::logs {
namespace {

// "Global Step", "trainer/global_step" and "global-step" all give "globalstep".
std::string letters_of(std::string_view name) {
  std::string letters = lowercase(name.substr(name.rfind('/') + 1));
  std::erase_if(letters, [](char c) { return c < 'a' || c > 'z'; });
  return letters;
}

bool counts_from_start(std::string_view letters) {
  return is_one_of(letters, {"globalstep", "globalsteps", "numupdates", "totaltimesteps",
                             "currentsteps", "trainstep", "iternum"});
}

}  // namespace

Column column_named(std::string_view name) {
  const std::string letters = letters_of(name);
  if (counts_from_start(letters) ||
      is_one_of(letters, {"step", "steps", "iter", "iters", "iteration", "iterations", "itr",
                          "update", "updates", "timesteps"})) {
    return Column::step;
  }
  if (is_one_of(letters, {"epoch", "epochs", "ep", "round"})) return Column::epoch;
  const bool is_name = is_one_of(letters, {"checkpoint", "ckpt", "name", "file", "filename", "path",
                                           "model", "checkpointname", "checkpointpath"});
  return is_name ? Column::checkpoint : Column::value;
}

bool names_split(std::string_view word) {
  return word.size() < 12 &&
         is_one_of(lowercase(word), {"train", "training", "val", "valid", "validation", "eval",
                                     "evaluation", "dev", "test"});
}

void RowBuilder::add_number(std::string_view name, double number) {
  const Column column = column_named(name);
  if (column == Column::value) row_.values.push_back({std::string(name), number});
  if (number != std::trunc(number) || !(std::abs(number) < 0x1p53)) return;
  const auto whole = static_cast<int64_t>(number);
  if (column == Column::epoch && !row_.epoch) row_.epoch = whole;
  if (column == Column::checkpoint) add_text(name, std::to_string(whole));
  if (column != Column::step || has_global_step_) return;
  has_global_step_ = counts_from_start(letters_of(name));
  if (has_global_step_ || !row_.step) row_.step = whole;
}

void RowBuilder::add_text(std::string_view name, std::string_view text) {
  if (names_split(text)) {
    split_ = lowercase(text);
  } else if (column_named(name) == Column::checkpoint && !has_named_checkpoint_) {
    has_named_checkpoint_ = true;
    row_.checkpoint = text;
  } else if (row_.checkpoint.empty()) {
    row_.checkpoint = text;
  }
}

void RowBuilder::add_ambiguous(std::string_view name, std::string_view text) {
  row_.values.push_back(
      {std::string(name), std::numeric_limits<double>::quiet_NaN(), std::string(text)});
}

bool RowBuilder::finish(const RowVisitor& visit) {
  const bool is_row = !row_.values.empty() && (row_.step || row_.epoch || !row_.checkpoint.empty());
  for (LoggedValue& value : row_.values) {
    if (!split_.empty() && !lowercase(value.name).starts_with(split_.substr(0, 3)))
      value.name.insert(0, split_ + '/');
  }
  if (is_row) visit(row_);
  *this = {};
  return is_row;
}

}  // namespace ckavg::logs
