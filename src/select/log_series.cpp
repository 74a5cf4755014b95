#include "select/log_series.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/metric_names.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

bool are_equal(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

class LogGatherer {
 public:
  LogGatherer(std::span<Member* const> members,
              const std::function<bool(const std::string&)>& wanted)
      : wanted_(wanted) {
    for (const Member* member : members) {
      const Name& name = member->name;
      const Facts& facts = member->facts;
      for (const std::optional<int64_t> number :
           {name.step, name.epoch, name.count, facts.step, facts.epoch, facts.logged_step,
            member->counter}) {
        if (!number || std::abs(static_cast<double>(*number)) > 0x1p62) continue;
        numbers_.insert({*number - 1, *number, *number + 1});
      }
      add_names_of(*member);
    }
  }

  void read(const logs::LogFile& file, bool is_named_by_user) {
    const SourcePtr source = open_input(file.path);
    bool has_wanted_rows = false;
    Diagnostics damage;
    try {
      const logs::Kind kind = logs::kind_of_log(source);
      damage = logs::read_log(source, kind, [&](const logs::Row& row) {
        has_wanted_rows = add_row(file, kind, row) || has_wanted_rows;
      });
    } catch (const Error& error) {
      if (is_named_by_user || is_failure_to_read(error)) throw;
      if (has_wanted_rows) damage.add(Code::doubtful_score, "{}", error.what());
    }
    result_.diagnostics.add(damage);
  }

  GatheredLogs finish() && {
    for (LogSeries& series : result_.series) {
      const Stream& stream = streams_[series.file->stream];
      series.by_step.is_trained_at_zero = is_trained_at_step_zero_;
      series.by_epoch.is_trained_at_zero = is_trained_at_epoch_zero_;
      std::erase_if(series.by_step.cells, [&](const auto& item) {
        return std::ranges::any_of(stream.restarts, [&](const Restart& restart) {
          return item.first >= restart.step && item.second.moment < restart.moment;
        });
      });
    }
    return std::move(result_);
  }

 private:
  struct Restart {
    int64_t step;
    std::pair<double, uint64_t> moment;
  };

  struct Stream {
    // By metric: the index in `result_.series`, or empty if the metric is not wanted.
    std::unordered_map<std::string, std::optional<size_t>> places;
    std::vector<Restart> restarts;
  };

  // Registers the names by which a table may refer to `member`: any trailing part of its path, with
  // or without the suffix. A spelling that fits two checkpoints refers to neither.
  void add_names_of(const Member& member) {
    const auto add = [&](const std::string& spelling) {
      const auto [known, is_new] = by_name_.emplace(lowercase(spelling), &member);
      if (known->second != &member) known->second = nullptr;
    };
    for (const fs::path& path : {member.path, member.tree}) {
      if (path.empty()) continue;
      const std::string whole = absolute_normal(path);
      for (size_t slash = whole.find('/'); slash != std::string::npos;
           slash = whole.find('/', slash + 1)) {
        const std::string ending = whole.substr(slash + 1);
        add(ending);
        if (!member.name.suffix.empty() && lowercase(ending).ends_with(member.name.suffix))
          add(ending.substr(0, ending.size() - member.name.suffix.size()));
      }
    }
    for (const std::string& copy : member.copies) add(copy);
  }

  // Returns the member that a table's cell names, or null. The run may have been moved since the
  // table was written, so the longest trailing part of the path that matches is used.
  [[nodiscard]] const Member* member_named(std::string name) const {
    std::ranges::replace(name, '\\', '/');
    name = lowercase(name);
    while (name.ends_with('/')) name.pop_back();
    while (!by_name_.contains(name)) {
      if (!contains(name, "/")) return nullptr;
      name.erase(0, name.find('/') + 1);
    }
    return by_name_.at(name);
  }

  LogSeries* series_for(const logs::LogFile& file, logs::Kind kind, const std::string& name) {
    constexpr size_t kMostNames = 300;
    constexpr size_t kMostRemembered = 20'000;
    constexpr size_t kLongestName = 300;
    if (name.size() > kLongestName) return nullptr;
    auto& places = streams_[file.stream].places;
    auto place = places.find(name);
    if (place == places.end()) {
      const std::string metric = file.prefix + name;
      const bool is_wanted = wanted_(metric) && result_.series.size() < kMostNames;
      if (result_.metrics.size() < kMostNames) result_.metrics.insert(metric);
      if (!is_wanted && places.size() >= kMostRemembered) return nullptr;
      place = places.emplace(name, is_wanted ? std::optional(result_.series.size()) : std::nullopt)
                  .first;
      if (is_wanted) result_.series.push_back({.metric = metric, .kind = kind, .file = &file});
    }
    return place->second ? &result_.series[*place->second] : nullptr;
  }

  void add_cell(LogAxis& axis, int64_t number, const LogCell& cell) const {
    if (number == axis.first && !are_equal(cell.value, axis.first_value)) axis.starts_twice = true;
    if (!axis.first || number < *axis.first) {
      axis.first = number;
      axis.first_value = cell.value;
      axis.starts_twice = false;
    }
    axis.last = std::max(axis.last.value_or(number), number);
    if (!numbers_.contains(number)) return;
    LogCell& known = axis.cells.try_emplace(number, cell).first->second;
    if (known.moment < cell.moment) known = cell;
  }

  // Returns whether the row has a wanted metric.
  bool add_row(const logs::LogFile& file, logs::Kind kind, const logs::Row& row) {
    constexpr size_t kMostRestarts = 10'000;
    const std::pair<double, uint64_t> moment(row.time, rows_++);
    Stream& stream = streams_[file.stream];
    if (row.marks_restart && stream.restarts.size() < kMostRestarts)
      stream.restarts.push_back({row.step.value_or(0), moment});
    const Member* named = row.checkpoint.empty() ? nullptr : member_named(row.checkpoint);
    bool is_wanted = false;
    for (const logs::LoggedValue& value : row.values) {
      if ((row.step == 0 || row.epoch == 0) && is_training_metric(file.prefix + value.name)) {
        is_trained_at_step_zero_ = is_trained_at_step_zero_ || row.step == 0;
        is_trained_at_epoch_zero_ = is_trained_at_epoch_zero_ || row.epoch == 0;
      }
      if (!row.step && !row.epoch && named == nullptr) continue;
      LogSeries* series = series_for(file, kind, value.name);
      if (series == nullptr) continue;
      is_wanted = true;
      const LogCell cell{value.number, value.ambiguous_text, &file, moment};
      if (row.step) add_cell(series->by_step, *row.step, cell);
      if (row.epoch) add_cell(series->by_epoch, *row.epoch, cell);
      if (named == nullptr) continue;
      LogCell& known = series->by_name.try_emplace(named, cell).first->second;
      series->repeats_a_name = series->repeats_a_name || !are_equal(known.value, cell.value);
      known = cell;
    }
    return is_wanted;
  }

  const std::function<bool(const std::string&)>& wanted_;
  std::unordered_set<int64_t> numbers_;
  std::unordered_map<std::string, const Member*> by_name_;
  std::map<std::string, Stream> streams_;
  uint64_t rows_ = 0;
  bool is_trained_at_step_zero_ = false;
  bool is_trained_at_epoch_zero_ = false;
  GatheredLogs result_;
};

}  // namespace

GatheredLogs gather_logs(std::span<const logs::LogFile> files, std::span<Member* const> members,
                         const std::function<bool(const std::string&)>& wanted,
                         bool is_named_by_user) {
  LogGatherer gatherer(members, wanted);
  for (const logs::LogFile& file : files) gatherer.read(file, is_named_by_user);
  return std::move(gatherer).finish();
}

}  // namespace ckavg
