#include "merge/adapter_variant.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/renamings.h"
#include "frameworks/token_tables.h"
#include "merge/adapter_file.h"
#include "merge/experts.h"

namespace ckavg::merging {
namespace {

// Returns `table` with the row of each token replaced by a row of `rows`, in the order of `tokens`.
ValuePtr with_rows(const ValuePtr& table, const ValuePtr& rows,
                   const std::vector<uint64_t>& tokens) {
  const ValuePtr wide_table = Value::cast_to(DType::float32, table);
  const ValuePtr wide_rows = Value::cast_to(DType::float32, rows);
  const auto band = [&](uint64_t start, uint64_t count) {
    return Box{{start, 0}, {count, table->shape[1]}};
  };
  std::map<uint64_t, uint64_t> by_token;
  for (uint64_t row = 0; row < tokens.size(); ++row) by_token[tokens[row]] = row;
  by_token[table->shape[0]] = 0;  // A sentinel, to add the rows after the last token.
  Join join;
  for (uint64_t next = 0; const auto& [token, row] : by_token) {
    if (token > next)
      join.blocks.push_back({band(next, token - next), wide_table, band(next, token - next)});
    next = token + 1;
    if (token == table->shape[0]) break;
    Join::Block* last = join.blocks.empty() ? nullptr : &join.blocks.back();
    if (last != nullptr && last->value == wide_rows &&
        last->box.origin[0] + last->box.extent[0] == row) {
      last->place.extent[0] = ++last->box.extent[0];
    } else {
      join.blocks.push_back({band(token, 1), wide_rows, band(row, 1)});
    }
  }
  return Value::joined(table->name, DType::float32, table->shape, std::move(join));
}

class AdapterApplier {
 public:
  AdapterApplier(const Source& source, BaseModel& base, Variant start)
      : adapter_(source), base_(base), variant_(std::move(start)) {}

  AppliedAdapter run() && {
    if (adapter_.has_default_scales()) {
      found_.add(Code::merged,
                 "the adapters record no lora_alpha, so each has a scale of 1, as in diffusers");
    }
    replace_whole_tensors();
    extend_logits_bias();
    replace_trained_tokens();
    const ExpertUpdates experts = find_expert_updates(adapter_, base_);
    std::set<const Module*> on_experts;
    for (const PlacedUpdate& placed : experts.updates) {
      on_experts.insert(placed.module);
      add_update(placed, 0);
    }
    std::vector<Target> targets;
    std::vector<std::string> unplaced;
    for (const Module& module : adapter_.modules) {
      if (on_experts.contains(&module)) continue;
      const auto matrix = experts.matrices.find(&module);
      if (const std::optional<Target> target =
              find_target(module, matrix != experts.matrices.end() ? matrix->second : "")) {
        targets.push_back(*target);
      } else {
        unplaced.push_back(module.a->name);
      }
    }
    if (!unplaced.empty()) fail_no_place_in_base(adapter_.source, unplaced, base_);
    for (const Target& target : targets) add_module(target, is_transposed(target, targets));
    return {std::move(variant_), std::move(adapter_.config), std::move(found_)};
  }

 private:
  // A module and the weight that it changes.
  struct Target {
    const Module* module;
    size_t place;
    std::string name;                   // The config's patterns are matched against this name.
    std::optional<bool> is_transposed;  // Empty if the weight is square.
  };

  [[nodiscard]] ValuePtr value_at(size_t place) const { return base_.value_in(variant_, place); }

  // Returns the other places that the base ties to the table of tokens at `place`.
  [[nodiscard]] std::vector<size_t> places_tied_to(size_t place) const {
    std::vector<size_t> tied;
    const ValuePtr& table = base_.places[place].value;
    if (!base_.tokens.embedding || table != base_.places[*base_.tokens.embedding].value)
      return tied;
    for (size_t other = 0; other < base_.places.size(); ++other) {
      if (other != place && base_.places[other].value == table) tied.push_back(other);
    }
    return tied;
  }

  void replace_whole_tensors() {
    // Only a saved module at the top level may be new. A deeper module is more likely to be a
    // module of the base under an unknown name.
    const auto is_saved_at_top = [&](const std::string& name) {
      const std::string top = name.substr(0, name.find('.'));
      return !is_token_embedding(name) &&
             std::ranges::count(at_path(adapter_.config, "modules_to_save"), Json(top)) > 0;
    };
    Variant own;
    const std::vector<std::string> unplaced =
        place_whole_tensors(adapter_.source, adapter_.whole_tensors, is_saved_at_top, base_, own);
    if (!unplaced.empty()) fail_no_place_in_base(adapter_.source, unplaced, base_);
    // An embedding that PEFT saved because it was resized or adapted is still the head's matrix
    // too. An embedding in `modules_to_save` is a copy, and only that copy was trained.
    for (const Weights::Item& item : adapter_.whole_tensors) {
      const std::optional<size_t> place = base_.find(item.name);
      if (!place) continue;
      const bool is_own_copy = adapter_.has_own_copy_of(item.name);
      if (is_own_copy) warn_if_shared(*place, item.name);
      for (const size_t other : places_tied_to(*place)) {
        has_untied_copy_ = has_untied_copy_ || is_own_copy;
        if (!is_own_copy) own.try_emplace(other, own.at(*place));
      }
    }
    for (auto& [place, value] : own) variant_[place] = std::move(value);
  }

  // BART and its kin have a buffer with an element for each token. Resizing appends zeros to the
  // buffer, and PEFT does not save it.
  void extend_logits_bias() {
    const auto bias = std::ranges::find(base_.places, "final_logits_bias", &Place::name);
    const auto place = static_cast<size_t>(bias - base_.places.begin());
    if (bias == base_.places.end() || !base_.tokens.embedding) return;
    const ValuePtr before = value_at(place);
    const Shape shape = {1, value_at(*base_.tokens.embedding)->shape.front()};
    if (!before || before->shape.size() != 2 || before->shape[0] != 1 ||
        before->shape[1] >= shape[1])
      return;
    const Box old = Box::whole(before->shape);
    const Box added = {{0, old.extent[1]}, {1, shape[1] - old.extent[1]}};
    const ValuePtr zeros = Value::zeros(bias->name, before->dtype, shape);
    variant_[place] = Value::joined(bias->name, before->dtype, shape,
                                    {{{old, before, old}, {added, zeros, added}}});
  }

  // Warns that a change to one module reaches all the modules that share the tensor at `place`.
  void warn_if_shared(size_t place, const std::string& changed_by) {
    const std::string& name = base_.places[place].name;
    if (!is_stored_for_several_modules(name, base_.config)) return;
    found_.add(Code::tied_head,
               "{} of {} is for one module, but the base stores {} once for several modules. The "
               "output has the change in all of them",
               quote(changed_by), adapter_.source.label(), quote(name));
  }

  // PEFT gives the head the trained tokens' rows if the top level of the loaded config ties the
  // two, and if PEFT finds the head. Neither need agree with what the model really ties.
  // Transformers 4 takes a silent config for tied, though its "text_config" unties the head.
  // Transformers 5 takes every T5 for tied, even Flan-T5.
  void warn_if_head_is_in_doubt(size_t place, const Weights::Item& rows) {
    if (has_untied_copy_ || !base_.config.is_object()) return;
    const bool is_said_to_be_untied =
        at_path(base_.config, "tie_word_embeddings") == false && !ties_more_than_head(base_.config);
    const bool may_disagree =
        base_.tie ? !owner_of_head(rows.name).empty() : base_.tokens.head && !is_said_to_be_untied;
    const bool is_in_doubt =
        confuses_trained_tokens(base_.config) || (place == base_.tokens.embedding && may_disagree);
    if (!is_in_doubt) return;
    found_.add(Code::tied_head,
               "nothing shows whether the trained tokens of {} also changed the head. The output's "
               "head {} them. Compare the output's logits with the unmerged adapter's",
               adapter_.source.label(), base_.tie ? "has" : "lacks");
  }

  // Returns the token of each of the item's rows. In the config, a plain list applies to the input
  // embedding, and a mapping has a list for each module that it names.
  [[nodiscard]] std::vector<uint64_t> tokens_of(const Weights::Item& item,
                                                uint64_t table_size) const {
    const Json& all = at_path(adapter_.config, "trainable_token_indices");
    const Json* list = all.is_object() && all.size() == 1 ? &all.front() : &all;
    for (const auto& [module, indexes] : all.items()) {
      if (all.is_object() && item.name.ends_with(module)) list = &indexes;
    }
    std::vector<uint64_t> tokens;
    for (const Json& token : *list) {
      if (list->is_array() && token.is_number_unsigned() && token < table_size)
        tokens.push_back(token);
    }
    if (tokens.size() == list->size() &&
        std::set(tokens.begin(), tokens.end()).size() == tokens.size())
      return tokens;
    fail(ErrorKind::mismatch,
         "the trainable_token_indices for {} of {} are not distinct rows of a table of {}. If the "
         "vocabulary grew, save the adapter with save_embedding_layers=True",
         quote(adapter_.source.checkpoint.entries[item.entry].name), adapter_.source.label(),
         table_size);
  }

  void replace_trained_tokens() {
    Variant own;
    for (const Weights::Item& item : adapter_.trained_tokens) {
      const Entry& entry = adapter_.source.checkpoint.entries[item.entry];
      const std::optional<size_t> place = base_.find(item.name + ".weight");
      if (!place || !value_at(*place) || value_at(*place)->shape.size() != 2 ||
          own.contains(*place))
        fail_no_place_in_base(adapter_.source, {entry.name}, base_);
      const ValuePtr table = value_at(*place);
      const std::vector<uint64_t> tokens = tokens_of(item, table->shape[0]);
      if (entry.tensor() == nullptr || family_of(entry.tensor()->dtype()) != Family::real ||
          entry.tensor()->shape() != Shape{tokens.size(), table->shape[1]}) {
        fail(ErrorKind::mismatch,
             "{} of {} does not have a row of the embedding for each of the config's {}",
             quote(entry.name), adapter_.source.label(), count_of(tokens.size(), "token"));
      }
      if (adapter_.trained_tokens.size() == 1) warn_if_head_is_in_doubt(*place, item);
      own[*place] = with_rows(table, Value::copy_of(entry.name, *entry.tensor()), tokens);
    }
    // If the embedding and the head are tied, trained tokens change both.
    for (const auto& [place, value] : own) {
      for (const size_t other : places_tied_to(place)) {
        if (!has_untied_copy_ && !own.contains(other)) variant_[other] = value;
      }
      variant_[place] = value;
    }
  }

  // Finds the base's weight that the module changes. `parameter` is the weight's name if the config
  // states it, and otherwise empty.
  std::optional<Target> find_target(const Module& module, const std::string& parameter) {
    const std::string path = module.plain_path();
    std::optional<size_t> place = base_.find_flattened(path);
    if (!place) place = base_.find(parameter.empty() ? path + ".weight" : parameter);
    if (!place) place = base_.find(path + ".in_proj_weight");  // MultiheadAttention's.
    if (!place || !value_at(*place)) return std::nullopt;

    // The projection within a MultiheadAttention has the settings of the whole module.
    Target target{
        &module, *place,
        parameter.empty() ? module.path.substr(0, module.path.find(".base_layer")) : parameter};
    const Shape& shape = value_at(*place)->shape;
    const Shape& a = module.a->tensor()->shape();
    // A convolution with a kernel of one element may be stored as a linear layer, or the reverse.
    const bool has_same_kernel =
        shape.size() >= 2 && (module.is_of_mlx ? shape.size() == 2 : shape[1] == a[1]);
    const bool is_straight = has_same_kernel && !module.is_embedding &&
                             shape[0] == module.outputs() &&
                             volume(shape) == module.outputs() * module.inputs();
    const bool is_turned = a.size() == 2 && shape == Shape{module.inputs(), module.outputs()};
    if (!is_straight && !is_turned) {
      fail(ErrorKind::mismatch,
           "{} of {} makes an update of {}, which does not fit {}, of {} in the base\n  Was it "
           "trained from this "
           "base? A grouped convolution cannot be merged",
           quote(module.a->name), adapter_.source.label(),
           to_string({module.outputs(), module.inputs()}), quote(base_.places[*place].name),
           to_string(shape));
    }
    if (is_straight != is_turned) target.is_transposed = is_turned;
    return target;
  }

  // Returns whether the target's weight is stored as [in, out]. The config's `fan_in_fan_out`
  // describes only the last layer that PEFT adapted, so that flag is the last resort.
  [[nodiscard]] bool is_transposed(const Target& target, const std::vector<Target>& all) const {
    if (target.is_transposed) return *target.is_transposed;
    const Module& module = *target.module;
    if (module.is_of_mlx) return is_token_embedding(module.path + ".weight");
    const bool is_conv1d = is_named_as_conv1d(module.path);
    for (const char* key : {"model_type", "decoder/model_type"}) {
      if (has_conv1d_layers(text_at(base_.config, key).value_or(""))) return is_conv1d;
    }
    std::set<bool> seen;
    for (const Target& other : all) {
      if (other.is_transposed && !other.module->is_embedding &&
          is_named_as_conv1d(other.module->path) == is_conv1d)
        seen.insert(*other.is_transposed);
    }
    return seen.size() == 1 ? *seen.begin() : at_path(adapter_.config, "fan_in_fan_out") == true;
  }

  void add_module(const Target& target, bool is_turned) {
    const Module& module = *target.module;
    Update update = {module.output_side(), module.input_side(), module.rank(),
                     adapter_.scale_of(module, target.name, module.rank())};
    if (is_turned) std::swap(update.left, update.right);
    const double scale = update.scale;
    // Before 0.22, PEFT added this update of a MultiheadAttention twice, in training as in merging.
    if (module.path.ends_with(".base_layer.out_proj") && adapter_.is_older_than(22))
      update.scale *= 2;
    // mlx-lm gives an embedding a magnitude for each token, where PEFT has a magnitude for each
    // column.
    add_update({target.place, update, &module}, is_turned && !module.is_of_mlx ? 1 : 0);
    warn_if_shared(target.place, module.a->name);
    if (module.bias != nullptr) add_bias(module, target.place, scale);
  }

  void add_update(const PlacedUpdate& placed, size_t magnitude_axis) {
    const auto& [place, update, module, has_experts] = placed;
    const ValuePtr before = value_at(place);
    const std::string& name = base_.places[place].name;
    if (const auto [other, is_new] = updated_.emplace(place, module); !is_new) {
      fail(ErrorKind::mismatch, "{} and {} of {} would both change {}",
           quote(other->second->a->name), quote(module->a->name), adapter_.source.label(),
           quote(name));
    }
    if (family_of(before->dtype) != Family::real) {
      fail(ErrorKind::unsupported,
           "{} is {} in the base, so the update from {} cannot be added to it. Name an unquantised "
           "base",
           quote(name), name_of(before->dtype), quote(module->a->name));
    }
    const Tensor* magnitudes =
        module->magnitudes != nullptr ? module->magnitudes->tensor() : nullptr;
    if (magnitudes != nullptr && volume(magnitudes->shape()) != before->shape[magnitude_axis]) {
      fail(ErrorKind::mismatch, "{} of {} is {}, which does not fit {}, of {} in the base",
           quote(module->magnitudes->name), adapter_.source.label(), to_string(magnitudes->shape()),
           quote(name), to_string(before->shape));
    }
    variant_[place] =
        Value::updated(name, {before, {update}, has_experts, magnitudes, magnitude_axis});
  }

  void add_bias(const Module& module, size_t weight, double scale) {
    const std::string& name = base_.places[weight].name;
    const std::optional<size_t> place = base_.find(name.substr(0, name.rfind("weight")) + "bias");
    const ValuePtr before = place ? value_at(*place) : nullptr;
    const Copy* copy = before ? std::get_if<Copy>(&before->op) : nullptr;
    if (!place || copy == nullptr || before->shape != module.bias->tensor()->shape() ||
        family_of(before->dtype) != Family::real)
      fail_no_place_in_base(adapter_.source, {module.bias->name}, base_);
    variant_[*place] =
        Value::sum_of(before->name, DType::float32, before->shape,
                      {{copy->from, module.bias->tensor()},
                       std::make_shared<Arithmetic>(Arithmetic::multipliers({1, scale}))});
  }

  AdapterFile adapter_;
  BaseModel& base_;
  Variant variant_;
  std::map<size_t, const Module*> updated_;  // By place.
  Diagnostics found_;
  bool has_untied_copy_ = false;  // The adapter trained its own copy of the tied head or embedding.
};

}  // namespace

AppliedAdapter apply_adapter(const Source& source, BaseModel& base, Variant start) {
  return AdapterApplier(source, base, std::move(start)).run();
}

}  // namespace ckavg::merging
