#include "recipe/weighting.h"

#include <map>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

void check_width(double width) {
  if (width >= 1e-4 && width <= 0.3) return;
  fail(ErrorKind::usage,
       "a profile's relative width is from 0.0001 to 0.3, and often 0.05 to 0.15, not {}", width);
}

Weighting Weighting::parse(const std::string& text) {
  static const std::map<std::string, Kind> kinds = {
      {"", Kind::uniform},     {"uniform", Kind::uniform},  {"ramp", Kind::ramp},
      {"wsm", Kind::wsm},      {"ema:", Kind::ema},         {"steps", Kind::steps},
      {"power:", Kind::power}, {"posthoc:", Kind::posthoc}, {"interval", Kind::interval}};
  const size_t colon = text.find(':');
  const bool has_parameter = colon != std::string_view::npos;
  const auto kind = kinds.find(has_parameter ? text.substr(0, colon + 1) : text);
  const double parameter = has_parameter ? parse_number(text.substr(colon + 1)).value_or(0) : 1;
  if (kind == kinds.end() || !(parameter > 0 && parameter <= 1)) {
    fail(ErrorKind::usage,
         "--weighting takes uniform, ramp, wsm, steps, interval, power:WIDTH, posthoc:WIDTH, or "
         "ema:DECAY with a decay above 0 and at most 1, not {}",
         quote(text));
  }
  if (has_parameter && kind->second != Kind::ema) check_width(parameter);
  return {kind->second, parameter, text};
}

}  // namespace ckavg
