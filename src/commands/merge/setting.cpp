#include "commands/merge/setting.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::mergekit {
namespace {

double read_number(const Json& written, const std::string& where) {
  std::optional<double> number;
  if (written.is_boolean()) number = written == true ? 1 : 0;
  if (written.is_number()) number = written.get<double>();
  if (written.is_string()) {
    // YAML 1.1, which mergekit reads, has more words for true and false.
    const std::string word = lowercase(written.get<std::string>());
    number = parse_number(word);
    if (is_one_of(word, {"yes", "on", "no", "off"}))
      number = is_one_of(word, {"yes", "on"}) ? 1 : 0;
  }
  if (!number || !(std::abs(*number) <= 1e6))
    fail(ErrorKind::corrupt, "{} must be a number from -1e6 to 1e6, and is {}", where,
         quote(to_text(written)));
  return *number;
}

std::vector<double> read_gradient(const Json& written, const std::string& where) {
  if (!written.is_array() || written.empty()) return {read_number(written, where)};
  std::vector<double> numbers;
  for (const Json& item : written) numbers.push_back(read_number(item, where));
  return numbers;
}

}  // namespace

void check_keys(const Json& written, const std::vector<std::string>& known,
                const std::string& where) {
  if (!written.is_object()) fail(ErrorKind::corrupt, "{} must be a mapping", where);
  for (const auto& item : written.items()) {
    const std::string& key = item.key();
    if (std::ranges::count(known, key) > 0) continue;
    const auto meant = std::ranges::find_if(known, [&](const std::string& word) {
      return lowercase(key) == word || (word.size() > 3 && is_misspelling(key, word));
    });
    fail(ErrorKind::unsupported, "{} has {}, which ckavg does not take. {}", where, quote(key),
         meant != known.end() ? "Did you mean " + *meant + '?' : "It takes " + join(known, ", "));
  }
}

Setting::Setting(const Json& written, const std::string& where) {
  if (!written.is_array() || std::ranges::none_of(written, &Json::is_object)) {
    cases_.push_back({"", read_gradient(written, where)});
    return;
  }
  for (const Json& item : written) {
    check_keys(item, {"filter", "value"}, "an item of " + where);
    const Json& filter = at_path(item, "filter");
    if (!filter.is_null() && !filter.is_string())
      fail(ErrorKind::corrupt, "a filter of {} must be text. Put it in quotes", where);
    cases_.push_back({filter.is_null() || filter == "*" ? "" : filter.get<std::string>(),
                      read_gradient(at_path(item, "value"), "a value of " + where)});
  }
}

std::optional<double> Setting::value_for(const std::string& name, double depth) const {
  for (const auto& [filter, gradient] : cases_) {
    if (!contains(name, filter)) continue;
    const double place = depth * static_cast<double>(gradient.size() - 1);
    const auto before = static_cast<size_t>(place);
    const size_t after = std::min(before + 1, gradient.size() - 1);
    return gradient[before] +
           ((place - static_cast<double>(before)) * (gradient[after] - gradient[before]));
  }
  return std::nullopt;
}

std::vector<std::string> Setting::filters() const {
  std::vector<std::string> found;
  for (const Case& one : cases_) {
    if (!one.filter.empty()) found.push_back(one.filter);
  }
  return found;
}

}  // namespace ckavg::mergekit
