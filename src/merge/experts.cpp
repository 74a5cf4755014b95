#include "merge/experts.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg::merging {
namespace {

// A parameter with a matrix for each expert, and where the base keeps it.
struct ExpertParameter {
  const Module* module;
  std::string name;
  // The parameter's place, if the base stores the parameter as one tensor.
  std::optional<size_t> whole;

  // Otherwise, for each expert, the places of the matrices that lie one above the other.
  std::vector<std::vector<size_t>> pieces;

  Shape shape;
  std::optional<bool> is_transposed;  // Empty if the matrices are square.
};

// Returns the parameters that the config targets in the module at `path`, in the order in which
// models declare them.
std::vector<std::string> parameters_of(const std::string& path, const Json& config) {
  std::set<std::string> names;
  for (const Json& target : at_path(config, "target_parameters")) {
    const std::string full = target.is_string() ? target.get<std::string>() : "";
    const std::string name = full.substr(full.rfind('.') + 1);
    if (fmt::format(".{}.{}", path, name).ends_with('.' + full)) names.insert(name);
  }
  std::vector<std::string> ordered(names.begin(), names.end());
  std::ranges::stable_sort(ordered, {},
                           [](const std::string& name) { return contains(name, "down"); });
  return ordered;
}

// Fills in where the base has the parameter, and its shape. The shape stays empty if the base lacks
// the parameter.
void locate(ExpertParameter& stack, BaseModel& base) {
  stack.whole = base.find(stack.name);
  if (stack.whole) {
    if (const ValuePtr& value = base.places[*stack.whole].value) stack.shape = value->shape;
    return;
  }
  const std::string path = stack.module->plain_path();
  const std::string own = stack.name.substr(path.size() + 1);
  const std::vector<std::string> names =
      own == "gate_up_proj" ? std::vector<std::string>{"gate_proj", "up_proj"} : std::vector{own};
  std::set<Shape> shapes;
  for (bool is_there = true; is_there;) {
    std::vector<size_t> places;
    for (const std::string& name : names) {
      const std::optional<size_t> place =
          base.find(fmt::format("{}.{}.{}.weight", path, stack.pieces.size(), name));
      if (!place || !base.places[*place].value) continue;
      places.push_back(*place);
      shapes.insert(base.places[*place].value->shape);
    }
    is_there = places.size() == names.size();
    if (is_there) stack.pieces.push_back(std::move(places));
  }
  if (!stack.pieces.empty() && shapes.size() == 1 && shapes.begin()->size() == 2)
    stack.shape = {stack.pieces.size(), names.size() * shapes.begin()->front(),
                   shapes.begin()->back()};
}

void orient_by_shape(ExpertParameter& stack, const AdapterFile& adapter) {
  const Module& module = *stack.module;
  const Shape straight = {stack.shape.front(), module.outputs(), module.inputs()};
  const Shape transposed = {stack.shape.front(), module.inputs(), module.outputs()};
  if ((stack.shape != straight && stack.shape != transposed) || volume(stack.shape) == 0 ||
      module.rank() % stack.shape.front() != 0 || module.magnitudes != nullptr ||
      module.bias != nullptr) {
    fail(ErrorKind::mismatch, "{} of {} is {}, which does not fit {}, of {} in the base",
         quote(module.a->name), adapter.source.label(), to_string(module.a->tensor()->shape()),
         quote(stack.name), to_string(stack.shape));
  }
  if (straight != transposed) stack.is_transposed = stack.shape == transposed;
}

// Up to 0.18, PEFT transposed every update. Later releases go by a flag on the module, which a
// model with a file for each expert never has. Version 0.19.0 had that test the wrong way round.
bool is_square_update_transposed(const ExpertParameter& stack,
                                 const std::vector<ExpertParameter>& all,
                                 const AdapterFile& adapter) {
  for (const ExpertParameter& other : all) {
    if (other.is_transposed) return *other.is_transposed;
  }
  // A development version may be from either side of such a change.
  const std::string version = text_at(adapter.config, "peft_version").value_or("");
  const bool is_between =
      contains(version, "dev") && !adapter.is_older_than(18, 1) && adapter.is_older_than(20);
  if (!is_between && (adapter.is_older_than(19) || !stack.whole))
    return adapter.is_older_than(19, 1);
  fail(ErrorKind::unsupported,
       "the experts' matrices in {} are square, so nothing shows whether the update from {} of {} "
       "is to be "
       "transposed. Merge it with PEFT's merge_and_unload, in the environment that trained it",
       quote(stack.name), quote(stack.module->a->name), adapter.source.label());
}

void add_updates(const ExpertParameter& stack, bool is_transposed, const AdapterFile& adapter,
                 const BaseModel& base, std::vector<PlacedUpdate>& updates) {
  const Module& module = *stack.module;
  const uint64_t experts = stack.shape.front();
  const uint64_t rank = module.rank() / experts;
  Update update = {.left = {.from = module.b->tensor(),
                            .expert_step = 1,
                            .step = module.rank(),
                            .rank_step = experts},
                   .right = {.from = module.a->tensor(),
                             .expert_step = rank * module.inputs(),
                             .step = 1,
                             .rank_step = module.inputs()},
                   .rank = rank,
                   .scale = adapter.scale_of(module, stack.name, rank)};
  if (is_transposed) std::swap(update.left, update.right);
  if (stack.whole) updates.push_back({*stack.whole, update, &module, true});
  for (uint64_t expert = 0; expert < stack.pieces.size(); ++expert) {
    Update own = update;
    own.left.offset = expert * update.left.expert_step;
    own.right.offset = expert * update.right.expert_step;
    for (const size_t place : stack.pieces[expert]) {
      updates.push_back({place, own, &module});
      own.left.offset += base.places[place].value->shape.front() * own.left.step;
    }
  }
}

}  // namespace

ExpertUpdates find_expert_updates(const AdapterFile& adapter, BaseModel& base) {
  ExpertUpdates found;
  if (at_path(adapter.config, "target_parameters").empty()) return found;
  std::map<std::string, std::vector<const Module*>> by_path;
  for (const Module& module : adapter.modules) by_path[module.plain_path()].push_back(&module);

  std::vector<ExpertParameter> stacks;
  for (auto& [path, modules] : by_path) {
    // A bare name in the config, such as "down_proj", fits the path of any module.
    std::vector<ExpertParameter> own;
    std::vector<std::string> names;
    for (const std::string& name : parameters_of(path, adapter.config)) {
      ExpertParameter stack{modules.front(), fmt::format("{}.{}", path, name)};
      locate(stack, base);
      if (stack.shape.empty()) continue;
      own.push_back(std::move(stack));
      names.push_back(name);
    }
    if (own.empty()) continue;
    if (own.size() != modules.size()) {
      fail(ErrorKind::mismatch,
           "{} has {} for {}, such as {}, but the base has {} of its target_parameters there: {}",
           adapter.source.label(), count_of(modules.size(), "update"), quote(path),
           quote(modules.front()->a->name), own.size(), quote_some(names));
    }
    // Each further parameter wraps the module once more, so the first has the longest path.
    std::ranges::sort(modules, std::greater(),
                      [](const Module* module) { return module->path.size(); });
    for (size_t i = 0; i < own.size(); ++i) {
      own[i].module = modules[i];
      if (own[i].shape.size() == 2) {
        found.matrices[modules[i]] = own[i].name;
      } else {
        orient_by_shape(own[i], adapter);
        stacks.push_back(std::move(own[i]));
      }
    }
  }
  for (const ExpertParameter& stack : stacks) {
    const bool is_transposed = stack.is_transposed
                                   ? *stack.is_transposed
                                   : is_square_update_transposed(stack, stacks, adapter);
    add_updates(stack, is_transposed, adapter, base, found.updates);
  }
  return found;
}

}  // namespace ckavg::merging
