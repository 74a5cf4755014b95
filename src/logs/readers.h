// Readers for each format of log. A reader streams one file, and calls a visitor for each row in
// order.
#pragma once

#include "base/diagnostics.h"
#include "logs/row.h"
#include "store/source.h"

namespace ckavg::logs {

/// The formats, from the most to the least precise in how they store numbers.
enum class Kind : uint8_t { events, table, json, text };

/// Detects the format from the file's name and first line.
Kind kind_of_log(const SourcePtr& file);

/// Calls `visit` for each row, and returns warnings about damage. A truncated last record is not
/// damage, since the trainer may still be writing it.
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

/// A text file with no row in this many leading bytes is assumed not to be a log.
constexpr uint64_t kLongestPreamble = uint64_t{16} << 20U;

}  // namespace ckavg::logs
