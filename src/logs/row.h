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

  /// True if training restarted at `step`, which invalidates the earlier rows from that step on.
  bool marks_restart = false;
};

using RowVisitor = std::function<void(const Row&)>;

/// What a field of a log holds, by its name.
enum class Column : uint8_t { value, step, epoch, checkpoint };

Column column_named(std::string_view name);

/// Whether a word such as "val" or "train" says which data the values beside it were measured on.
bool names_split(std::string_view word);

/// Assembles a row from named fields. All the text formats share this class.
class RowBuilder {
 public:
  void add_number(std::string_view name, double number);

  /// Adds a field that is not a number. A split's name such as "val" becomes a prefix of the row's
  /// metric names, so the rows of "epoch,split,loss" yield "train/loss" and "val/loss". Other text
  /// may be a checkpoint's name.
  void add_text(std::string_view name, std::string_view text);

  void add_ambiguous(std::string_view name, std::string_view text);

  /// Calls `visit` if the row has a value and also a step, an epoch or a checkpoint's name. Then
  /// starts a new row. Returns whether `visit` was called.
  bool finish(const RowVisitor& visit);

 private:
  Row row_;
  std::string split_;
  bool has_global_step_ = false;
  bool has_named_checkpoint_ = false;
};

}  // namespace ckavg::logs
