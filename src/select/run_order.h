// Makes one series, oldest first, of the checkpoints that were found.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "select/run.h"

namespace ckavg {

/// What was found, in any order, and what was passed over.
struct Roll {
  std::string label;
  std::vector<Member> members;
  std::map<std::string, std::vector<std::string>> passed_over;  ///< Names, by reason.

  void pass_over(const std::string& reason, std::string name);

  /// Passes over the `unwanted` members, and gives them.
  std::vector<Member> remove_if(const std::function<bool(const Member&)>& unwanted,
                                const std::string& reason);
};

/// It is an error if there are several series, or no telling the order.
Run put_in_order(Roll roll);

}  // namespace ckavg
