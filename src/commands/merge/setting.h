#pragma once

#include <optional>
#include <string>
#include <vector>

#include "codec/json.h"

namespace ckavg::mergekit {

/// One parameter of a mergekit file, such as `weight`. In the file it is a number, a *gradient*,
/// which is a list of numbers spread evenly over the layers, or a list of `{filter, value}`.
class Setting {
 public:
  /// `where` names the parameter in errors.
  Setting(const Json& written, const std::string& where);

  /// Empty if no filter fits the tensor's name. `depth` is from 0 to 1.
  [[nodiscard]] std::optional<double> value_for(const std::string& name, double depth) const;

  /// The filters other than "*".
  [[nodiscard]] std::vector<std::string> filters() const;

 private:
  struct Case {
    std::string filter;  // A part of a name. Empty for all names.
    std::vector<double> gradient;
  };

  std::vector<Case> cases_;
};

/// Throws unless `written` is a mapping with no key but the `known` ones. `where` names the
/// mapping.
void check_keys(const Json& written, const std::vector<std::string>& known,
                const std::string& where);

}  // namespace ckavg::mergekit
