// Logs in JSON. Most have one object on each line. A small file may also be one document:
//
//   [{"epoch": 1, "loss": 0.5}, ...]          a list of records, perhaps under a key
//   {"epoch": [1, 2], "loss": [0.5, 0.4]}     a list for each column
//   {"epoch_1.pt": {"loss": 0.5}, ...}        a record for each checkpoint

#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "base/text.h"
#include "codec/json.h"
#include "logs/readers.h"
#include "logs/stream.h"

namespace ckavg::logs {
namespace {

class JsonRows {
 public:
  // parse_json turns Python's NaN into null, but null also means "not measured here". So a null
  // counts as NaN only if `text` contains "NaN" or "Infinity".
  JsonRows(std::string_view text, const RowVisitor& visit)
      : has_nan_(contains(text, "NaN") || contains(text, "Infinity")), visit_(visit) {}

  bool add_record(const Json& record) {
    if (record.is_object()) add_field("", record, 0);
    return row_.finish(visit_);
  }

  void add_document(const Json& document) {
    if (document.is_array()) {
      for (const Json& record : document) add_record(record);
    }
    if (!document.is_object()) return;
    size_t length = 0;
    for (const auto& [key, value] : document.items()) {
      if (value.is_array() && column_named(key) != Column::value) length = value.size();
      if (value.is_array() && !value.empty() && value.front().is_object()) add_document(value);
      if (!value.is_object()) continue;
      row_.add_text("checkpoint", key);
      add_record(value);
    }
    for (size_t i = 0; i < length; ++i) {
      for (const auto& [key, value] : document.items()) {
        if (value.is_array() && value.size() == length) add_field(key, value[i], 0);
      }
      row_.finish(visit_);
    }
  }

 private:
  void add_field(const std::string& name, const Json& value, int depth) {
    constexpr int kDeepest = 3;
    if (value.is_number()) {
      row_.add_number(name, value.get<double>());
    } else if (value.is_null() && has_nan_) {
      row_.add_number(name, std::numeric_limits<double>::quiet_NaN());
    } else if (value.is_string()) {
      const auto& text = value.get_ref<const std::string&>();
      const std::optional<double> number = parse_number(text);
      if (number && column_named(name) != Column::checkpoint) {
        row_.add_number(name, *number);
      } else {
        row_.add_text(name, text);
      }
    } else if (value.is_object() && depth < kDeepest) {
      for (const auto& [key, inner] : value.items())
        add_field(name.empty() ? key : fmt::format("{}/{}", name, key), inner, depth + 1);
    }
  }

  bool has_nan_;
  const RowVisitor& visit_;
  RowBuilder row_;
};

}  // namespace

void read_json_log(const SourcePtr& file, const RowVisitor& visit) {
  constexpr uint64_t kLargestDocument = uint64_t{4} << 20U;
  if (file->size() <= kLargestDocument) {
    const std::string text = file->read(0, file->size());
    const Json document = parse_json_if_sound(text);
    if (!document.is_null()) {
      JsonRows rows(text, visit);
      const auto is_list = [](const Json& value) { return value.is_array(); };
      if (!document.is_object() || std::ranges::any_of(document, is_list) ||
          !rows.add_record(document)) {
        rows.add_document(document);
      }
      return;
    }
  }
  LineStream lines(file);
  bool has_rows = false;
  while (const std::optional<std::string_view> line = lines.next()) {
    // Some loggers write a list with one record on each line, and some put a time in front.
    const size_t start = line->find('{');
    const size_t end = line->rfind('}');
    if (start < end && end != std::string_view::npos) {
      const std::string_view record = line->substr(start, end + 1 - start);
      has_rows = JsonRows(record, visit).add_record(parse_json_if_sound(record)) || has_rows;
    }
    if (!has_rows && lines.position() > kLongestPreamble) return;
  }
}

}  // namespace ckavg::logs
