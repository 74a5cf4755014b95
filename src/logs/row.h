// One record of a training log: how far training was, and the values that were logged there.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::logs {

struct LoggedValue {
  std::string name;
  double number = 0;  ///< NaN if the log says so.

  /// The text of a cell that can be read as two different numbers, such as "1,234". Usually empty.
  std::string ambiguous_text;
};

struct Row {
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  std::string checkpoint;  ///< A cell that may be a checkpoint's name.
  std::vector<LoggedValue> values;

  double time = 0;  ///< In seconds. Only an event file has times.

  /// Training started again at `step`, which voids the earlier rows from that step on.
  bool marks_restart = false;
};

using RowVisitor = std::function<void(const Row&)>;

/// What a field of a log holds, by its name.
enum class Column : uint8_t { value, step, epoch, checkpoint };

Column column_named(std::string_view name);

/// Whether a word such as "val" or "train" says which data the values beside it were measured on.
bool names_split(std::string_view word);

/// Makes a row of named fields, in any of the formats that are text.
class RowBuilder {
 public:
  void add_number(std::string_view name, double number);

  /// A text such as "val" goes in front of the names of the row's values, so that the rows of
  /// "epoch,split,loss" give "train/loss" and "val/loss".
  void add_text(std::string_view name, std::string_view text);

  void add_ambiguous(std::string_view name, std::string_view text);

  /// Passes the row on if it has a value and a place, and starts the next. Returns whether it had.
  bool finish(const RowVisitor& visit);

 private:
  Row row_;
  std::string split_;
  bool has_global_step_ = false;
  bool has_named_checkpoint_ = false;
};

}  // namespace ckavg::logs
