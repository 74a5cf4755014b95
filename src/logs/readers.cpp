#include "logs/readers.h"

#include <filesystem>

#include "base/fail.h"
#include "base/text.h"
#include "logs/stream.h"

namespace ckavg::logs {

Kind kind_of_log(const SourcePtr& file) {
  const std::filesystem::path name = lowercase(file->label());
  if (contains(name.filename().native(), "tfevents")) return Kind::events;
  if (is_one_of(name.extension().native(), {".csv", ".tsv"})) return Kind::table;
  LineStream lines = in_file(file->label(), [&] { return LineStream(file); });
  while (const std::optional<std::string_view> line = lines.next()) {
    const std::string text = trimmed(*line);
    if (text.empty() && lines.line_number() < 100) continue;
    if (text.starts_with("{\"") || text.starts_with("[{") || text == "{" || text == "[")
      return Kind::json;
    if (is_table_header(text)) return Kind::table;
    break;
  }
  return name.extension().native().starts_with(".json") ? Kind::json : Kind::text;
}

Diagnostics read_log(const SourcePtr& file, Kind kind, const RowVisitor& visit) {
  return in_file(file->label(), [&] {
    switch (kind) {
      case Kind::events: return read_events(file, visit);
      case Kind::table: read_table(file, visit); break;
      case Kind::json: read_json_log(file, visit); break;
      case Kind::text: read_text_log(file, visit); break;
    }
    return Diagnostics();
  });
}

}  // namespace ckavg::logs
