// A log that a script prints for people, with the step or the epoch and the scores on one line:
//
//   Steps: 1000   loss: 0.51   bleu: 22.0
//   12:00:01 INFO Epoch [3/10], Train Loss: 0.51, Val Loss: 0.62
//   [valid] step=500 acc=91.2%
//   step 250: train loss 1.93, val loss 2.01
//
// A field is a name, a colon or an equals sign, and a number. The colon or equals sign may be
// missing after a word such as "epoch" or "loss". A line with neither a step nor an epoch is
// skipped.

#include "base/text.h"
#include "frameworks/metric_names.h"
#include "logs/readers.h"
#include "logs/stream.h"

namespace ckavg::logs {
namespace {

bool is_alphabetic(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }
bool is_numeric(char c) { return c >= '0' && c <= '9'; }

class FieldScanner {
 public:
  FieldScanner(std::string_view line, RowBuilder& row) : rest_(line), row_(row) {}

  void run() && {
    while (!rest_.empty()) {
      if (is_alphabetic(rest_.front())) {
        read_field();
      } else if (rest_.starts_with("\x1b[")) {  // A colour.
        rest_.remove_prefix(std::min(rest_.find('m'), rest_.size() - 1) + 1);
      } else {
        rest_.remove_prefix(1);
      }
    }
  }

 private:
  template <typename Test>
  std::string_view take_while(const Test& test) {
    size_t size = 0;
    while (size < rest_.size() && test(rest_[size])) ++size;
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view take_name() {
    return take_while([](char c) {
      return is_alphabetic(c) || is_numeric(c) || c == '_' || c == '/' || c == '@' || c == '-' ||
             c == '.';
    });
  }

  // Consumes and returns a number, or consumes nothing if no number comes next. If `is_whole`,
  // "12,000" is one number.
  std::optional<double> take_number(bool is_whole) {
    const std::string_view before = rest_;
    std::string text(take_while([](char c) {
      return is_numeric(c) || is_alphabetic(c) || c == '.' || c == '-' || c == '+';
    }));
    while (is_whole && rest_.size() >= 4 && rest_[0] == ',' && is_numeric(rest_[1]) &&
           is_numeric(rest_[2]) && is_numeric(rest_[3]) && text.size() < 20) {
      text += rest_.substr(1, 3);
      rest_.remove_prefix(4);
    }
    if (text.ends_with('.')) text.pop_back();
    const std::optional<double> number = parse_number(text);
    if (!number) rest_ = before;
    return number;
  }

  void read_field() {
    std::string name(take_name());
    // "Val Loss" is one name.
    if (names_split(name) && rest_.size() > 1 && rest_[0] == ' ' && is_alphabetic(rest_[1])) {
      const std::string_view before = rest_;
      rest_.remove_prefix(1);
      const std::string_view second = take_name();
      if (column_named(second) == Column::value && names_metric(second)) {
        name.append("_").append(second);
      } else {
        rest_ = before;
      }
    }
    const Column column = column_named(name);
    const bool is_place = column == Column::step || column == Column::epoch;
    const std::string_view joint = take_while([&](char c) {
      return c == ' ' || c == ':' || c == '=' || c == '\'' || c == '"' ||
             (is_place && (c == '[' || c == '#'));
    });
    const bool has_sign = joint.find_first_of(":=") != std::string_view::npos;
    const std::optional<double> number =
        has_sign || is_place || names_metric(name) ? take_number(is_place) : std::nullopt;
    if (number && column != Column::checkpoint) {
      row_.add_number(
          split_.empty() || is_place || has_own_split(name) ? name : split_ + '/' + name, *number);
    } else if (names_split(name)) {
      split_ = lowercase(name);  // As in "train: loss=0.5 | valid: loss=0.6".
    }
  }

  static bool has_own_split(std::string_view name) {
    return names_split(name.substr(0, name.find_first_of("_/-.")));
  }

  std::string_view rest_;
  RowBuilder& row_;
  std::string split_;
};

}  // namespace

void read_text_log(const SourcePtr& file, const RowVisitor& visit) {
  LineStream lines(file);
  RowBuilder row;
  bool has_rows = false;
  while (const std::optional<std::string_view> line = lines.next()) {
    FieldScanner(*line, row).run();
    has_rows = row.finish(visit) || has_rows;
    if (!has_rows && lines.position() > kLongestPreamble) return;
  }
}

}  // namespace ckavg::logs
