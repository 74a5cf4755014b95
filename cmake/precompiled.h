// The library headers that most source files include. With CKAVG_PRECOMPILE_HEADERS, they are
// parsed once and then included in front of every file. A file must still include what it uses.
#pragma once

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <ranges>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <variant>
#include <vector>

// Nothing calls these functions. They use the JSON templates that most files use, so that the
// precompiled header holds the instantiations too.
namespace ckavg::precompiled {

template <typename Json>
Json use_json(const Json& value, const std::string& key) {
  Json object = {{key, 1}, {"text", key}, {"real", 1.0}, {"flag", true}};
  for (const auto& [name, member] : value.items()) object[name] = member;
  for (const Json& element : value) object["list"].push_back(element);
  if (value.contains("key") || value.find(key) != value.end() || value == object) {
    object["text"] = value.template get<std::string>();
    object["real"] = value.template get<double>();
    object["integer"] = value.template get<int64_t>();
  }
  return object;
}

inline void use_both_kinds_of_json() {
  use_json(nlohmann::json(), "");
  use_json(nlohmann::ordered_json(), "");
}

}  // namespace ckavg::precompiled
