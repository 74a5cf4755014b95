#include "model/tensor_path.h"

namespace ckavg {

using Kind = Segment::Kind;

bool is_under(std::string_view key, std::string_view name, const TensorPath& path) {
  if (!name.starts_with(key)) return false;
  if (!key.empty() && key.size() < name.size() && name[key.size()] != '.') return false;
  const bool is_whole_module = !path.empty() && path.front().kind == Kind::module;
  for (const Segment& segment : path) {
    if (segment.must_be_named() && (segment.end > key.size() || key.empty())) return false;
    const bool is_nested_model =
        segment.end > 0 && (segment.kind == Kind::mapping || segment.kind == Kind::module);
    if (key.empty() && is_nested_model && !is_whole_module) return false;
  }
  return true;
}

std::string key_of(std::string_view name, const TensorPath& path) {
  size_t end = 0;
  bool is_settled = false;  // A module or a side file is one set, whatever is nested in it.
  for (const Segment& segment : path) {
    if (segment.kind == Kind::list || (is_settled && !segment.must_be_named())) continue;
    // A file that is a single object has an empty name, so the object's attribute is the key.
    end = segment.must_be_named() && segment.end == 0 ? name.find('.') : segment.end;
    is_settled = segment.kind == Kind::module || segment.kind == Kind::file;
  }
  return std::string(name.substr(0, end));
}

TensorPath inside(Segment outer, const TensorPath& path) {
  TensorPath longer = {outer};
  for (const Segment& segment : path) {
    // The outer container takes the place of the inner root.
    if (segment.end > 0) longer.push_back({segment.kind, outer.end + 1 + segment.end});
  }
  return longer;
}

}  // namespace ckavg
