#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codec/json.h"

namespace ckavg::mergekit {

/// One parameter of a mergekit file, such as `weight`. The file may give a number, a *gradient* (a
/// list of numbers that is interpolated over the layers), or a list of `{filter, value}`.
class Setting {
 public:
  /// `where` names the parameter in errors.
  Setting(const Json& written, const std::string& where);

  /// Returns the value for the tensor `name`, or nothing if no filter matches. `depth` is the
  /// position of the tensor's layer, from 0 for the first to 1 for the last.
  [[nodiscard]] std::optional<double> value_for(const std::string& name, double depth) const;

  /// Returns the filters other than "*".
  [[nodiscard]] std::vector<std::string> filters() const;

 private:
  struct Case {
    std::string filter;  // A substring of tensor names. Empty to match every name.
    std::vector<double> gradient;
  };

  std::vector<Case> cases_;
};

/// Throws unless `written` is a mapping whose keys are all in `known`. `where` names the mapping in
/// errors.
void check_keys(const Json& written, const std::vector<std::string>& known,
                const std::string& where);

}  // namespace ckavg::mergekit
