// A table with a header, as a program or a spreadsheet saves it. The cells are separated by commas,
// semicolons, tabs or bars, and may be quoted. Titles may stand above the header.

#include <algorithm>
#include <limits>

#include "base/fail.h"
#include "base/pattern.h"
#include "base/text.h"
#include "logs/readers.h"
#include "logs/stream.h"

namespace ckavg::logs {
namespace {

using Cells = std::vector<std::string>;

struct Header {
  char separator = ',';
  Cells names;
  bool has_key_column = false;  // Some column is a step, an epoch or a checkpoint's name.
};

void erase_all(std::string& text, std::string_view part) {
  for (size_t at = text.find(part); at != std::string::npos; at = text.find(part, at))
    text.erase(at, part.size());
}

// Trims a cell, and removes the non-breaking and zero-width spaces with which spreadsheets pad
// cells and group digits.
std::string without_padding(std::string cell) {
  for (const std::string_view space : {"\xc2\xa0", "\xe2\x80\xaf", "\xe2\x80\x8b"})
    erase_all(cell, space);
  return trimmed(cell);
}

// Splits a line into cells. Returns nullopt if a quote is still open at the end, since a quoted
// cell may continue on the next line.
std::optional<Cells> split_cells(std::string_view line, char separator) {
  Cells cells(1);
  bool is_quoted = false;
  for (size_t i = 0; i < line.size(); ++i) {
    if (is_quoted && line.substr(i).starts_with("\"\"")) {
      cells.back() += line[i++];
    } else if (line[i] == '"' &&
               (is_quoted || cells.back().find_first_not_of(" =") == std::string::npos)) {
      if (!is_quoted) cells.back().clear();
      is_quoted = !is_quoted;
    } else if (line[i] == separator && !is_quoted) {
      cells.emplace_back();
    } else {
      cells.back() += line[i];
    }
  }
  if (is_quoted) return std::nullopt;
  for (std::string& cell : cells) cell = without_padding(std::move(cell));
  return cells;
}

// Parses `line` as a header with each separator. Prefers a result that has a step, epoch or
// checkpoint column, and then the result with the most columns.
Header header_in(std::string_view line) {
  Header best;
  for (const char separator : {',', ';', '\t', '|'}) {
    Header header{separator, split_cells(line, separator).value_or(Cells())};
    const auto is_value = [](const std::string& name) {
      return name.find_first_of(":=") != std::string::npos || parse_number(name);
    };
    const auto named = std::ssize(header.names) - std::ranges::count(header.names, "");
    if (named < 2 || std::ranges::any_of(header.names, is_value)) continue;
    header.has_key_column = std::ranges::any_of(header.names, [](const std::string& name) {
      return name.find_first_of("0123456789") == std::string::npos &&
             column_named(name) != Column::value;
    });
    if (std::pair(header.has_key_column, header.names.size()) >
        std::pair(best.has_key_column, best.names.size())) {
      best = std::move(header);
    }
  }
  return best;
}

struct Reading {
  std::optional<double> number;
  bool is_ambiguous = false;
};

// Reads a number as a spreadsheet shows it: "0,25", "1.234,5", "12 000" or "91.2%". "1,234" and
// "1.234" can each be read in two ways. Two clues decide: a step is a whole number, and a file with
// semicolons comes from a locale whose decimal mark is the comma. If neither helps, a point is the
// decimal mark, and a comma is ambiguous.
Reading read_cell(std::string text, Column column, char separator) {
  const bool is_whole = column != Column::value;
  if (const std::optional<double> plain = parse_number(text);
      plain && !(is_whole && contains(text, ".")))
    return {plain};
  if (text.size() > 40) return {};
  if (text.starts_with("\xe2\x88\x92")) text.replace(0, 3, "-");
  if (text.starts_with('(') && text.ends_with(')')) text = '-' + text.substr(1, text.size() - 2);
  if (text.ends_with('-') && text.size() > 1) text = '-' + text.substr(0, text.size() - 1);
  erase_all(text, "\xe2\x80\x99");
  std::erase_if(text, [](char c) { return c == ' ' || c == '\'' || c == '\xa0'; });
  if (text.starts_with('+')) text.erase(0, 1);
  const double scale = text.ends_with('%') ? 100 : 1;
  if (scale > 1) text.pop_back();

  static const Pattern one_group(R"(-?[1-9]\d{0,2}[.,]\d{3})");
  static const Pattern groups(R"(-?[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d+)?)");
  const char decimal_mark = separator == ';' ? ',' : '.';
  const bool has_decimal_mark = text.find(decimal_mark) != std::string::npos;
  bool is_grouped = true;
  if (one_group.match(text)) {
    if (is_whole && has_decimal_mark && column == Column::step) return {.is_ambiguous = true};
    if (!is_whole && contains(text, ",") && !has_decimal_mark) return {.is_ambiguous = true};
    is_grouped = is_whole && !has_decimal_mark;
  }
  if (const auto mark = groups.match(text); mark && is_grouped) std::erase(text, mark->front()[0]);
  std::ranges::replace(text, ',', '.');
  const std::optional<double> number = parse_number(text);
  return {number ? std::optional(*number / scale) : std::nullopt};
}

void add_cells(const Header& header, const Cells& cells, uint64_t line, RowBuilder& row) {
  for (size_t i = 0; i < std::min(cells.size(), header.names.size()); ++i) {
    const std::string& name = header.names[i];
    if (cells[i].empty() || name.empty()) continue;
    const Column column = column_named(name);
    const Reading reading =
        column == Column::checkpoint ? Reading() : read_cell(cells[i], column, header.separator);
    if (reading.is_ambiguous && column != Column::value) {
      fail(ErrorKind::corrupt,
           "line {} has the step {}, which may or may not be in thousands. Write steps as plain "
           "digits",
           line, quote(cells[i]));
    }
    if (reading.is_ambiguous) {
      row.add_ambiguous(name, cells[i]);
    } else if (reading.number) {
      row.add_number(name, *reading.number);
    } else {
      row.add_text(name, cells[i]);
    }
  }
}

// Returns the first header that has a step, epoch or checkpoint column, and sets `line_number` to
// its line. Failing that, returns the first possible header, since checkpoints' names may be under
// any heading.
Header find_header(const SourcePtr& file, uint64_t& line_number) {
  constexpr uint64_t kMostTitles = 30;
  Header best;
  LineStream lines(file);
  for (auto line = lines.next(); line && lines.line_number() <= kMostTitles; line = lines.next()) {
    Header header = header_in(*line);
    if (header.names.empty() || (!header.has_key_column && !best.names.empty())) continue;
    best = std::move(header);
    line_number = lines.line_number();
    if (best.has_key_column) break;
  }
  return best;
}

}  // namespace

bool is_table_header(std::string_view line) { return header_in(line).has_key_column; }

void read_table(const SourcePtr& file, const RowVisitor& visit) {
  uint64_t header_line = 0;
  const Header header = find_header(file, header_line);
  if (header.names.empty()) return;
  LineStream lines(file);
  RowBuilder row;
  std::string record;
  while (const std::optional<std::string_view> line = lines.next()) {
    if (lines.line_number() <= header_line) continue;
    if (!header.has_key_column && lines.position() > kLongestPreamble) return;
    record += *line;
    const std::optional<Cells> cells = split_cells(record, header.separator);
    if (!cells && record.size() > kLongestRecord / 16)
      fail(ErrorKind::corrupt, "a quote before line {} is never closed", lines.line_number());
    if (!cells) continue;
    record.clear();
    const auto is_filled = [](const std::string& cell) { return !cell.empty(); };
    if (cells->size() > header.names.size() && header.has_key_column &&
        std::any_of(cells->begin() + std::ssize(header.names), cells->end(), is_filled)) {
      fail(ErrorKind::corrupt,
           "line {} has more cells than the header. Does a number have a comma, and no quotes?",
           lines.line_number());
    }
    add_cells(header, *cells, lines.line_number(), row);
    row.finish(visit);
  }
}

}  // namespace ckavg::logs
