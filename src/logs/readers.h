// The formats of logs. Each reader streams one file, and passes on its rows in order.
#pragma once

#include "base/diagnostics.h"
#include "logs/row.h"
#include "store/source.h"

namespace ckavg::logs {

/// In order of how exactly each kind holds its numbers.
enum class Kind : uint8_t { events, table, json, text };

/// Tells the format from the file's name and its first line.
Kind kind_of_log(const SourcePtr& file);

/// Returns warnings of damage. A last record that is cut short is no damage, since the trainer may
/// be writing it.
Diagnostics read_log(const SourcePtr& file, Kind kind, const RowVisitor& visit);

/// TensorBoard's event files.
Diagnostics read_events(const SourcePtr& file, const RowVisitor& visit);

/// CSV and its relatives, as programs and spreadsheets save them.
void read_table(const SourcePtr& file, const RowVisitor& visit);

/// Whether a line could be the header of a table with a step, an epoch or a checkpoint's name.
bool is_table_header(std::string_view line);

/// JSON lines, or one JSON document that holds a list of records.
void read_json_log(const SourcePtr& file, const RowVisitor& visit);

/// Lines of "name: value" fields, such as "Epoch 3/10, val loss: 0.25".
void read_text_log(const SourcePtr& file, const RowVisitor& visit);

/// A file of text that has had no row by this many bytes is taken for something other than a log.
constexpr uint64_t kLongestPreamble = uint64_t{16} << 20U;

}  // namespace ckavg::logs
