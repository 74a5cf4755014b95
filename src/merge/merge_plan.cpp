#include "merge/merge_plan.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "engine/measuring.h"
#include "formats/huggingface/serving.h"
#include "frameworks/meaning.h"
#include "frameworks/renamings.h"
#include "frameworks/spellings.h"
#include "frameworks/tensor_names.h"
#include "merge/adapter_variant.h"
#include "merge/combining.h"
#include "merge/kinship.h"
#include "merge/merged_config.h"
#include "merge/untying.h"
#include "model/weight_keys.h"
#include "plan/alignment.h"
#include "plan/tensor_filter.h"
#include "store/files.h"

namespace ckavg::merging {
namespace {

// Returns the base's weights. --key is meant for the inputs, and applies to the base only if the
// base has the same keys, and not merely names that start with those keys.
Weights weights_of_base(const Checkpoint& base, const std::vector<std::string>& keys) {
  const bool has_keys = std::ranges::all_of(keys, [&](const std::string& key) {
    return std::ranges::any_of(base.entries,
                               [&](const Entry& entry) { return is_within_key(entry.key(), key); });
  });
  return weights_to_merge(base, has_keys ? keys : std::vector<std::string>());
}

const Tensor* tensor_in(const ValuePtr& value) {
  const Copy* copy = value ? std::get_if<Copy>(&value->op) : nullptr;
  return copy != nullptr ? copy->from : nullptr;
}

class MergePlanner {
 public:
  MergePlanner(const Ingredient& base, std::span<const Ingredient> inputs, const Recipe& recipe,
               Mixer mixer)
      : inputs_(inputs),
        recipe_(recipe),
        mixer_(std::move(mixer)),
        base_(*base.model, weights_of_base(*base.model, recipe.tensors.keys)),
        filter_(recipe.tensors, base_.weights) {
    mixer_.count_layers(base_.weights);
    if (recipe.output.cast) plan_.cast = recipe.output.cast->dtype;
    if (!base.adapter) return;
    AppliedAdapter applied = apply_adapter(source_of(*base.adapter), base_, {});
    plan_.diagnostics.add(applied.diagnostics);
    start_ = std::move(applied.variant);
  }

  Plan run() && {
    for (const Ingredient& input : inputs_) add_variant(input);
    if (base_.tie) settle_tie(*base_.tie);
    if (base_.bias_tie) settle_bias(*base_.bias_tie);
    merge_places();
    check_other_ties();
    describe_output();
    plan_.distances =
        check_inputs_match_base(base_, inputs_, variants_, recipe_, plan_.diagnostics);
    warn_of_patterns();
    std::move(mixer_).finish(plan_);
    return std::move(plan_);
  }

 private:
  Source source_of(const Checkpoint& checkpoint) {
    Candidates named = {&checkpoint, weights_to_merge(checkpoint, recipe_.tensors.keys).items};
    for (const Rename& rule : recipe_.tensors.renames) {
      const auto matches = [&](const Weights::Item& item) {
        return rule.pattern.occurs_in(item.name);
      };
      if (std::ranges::any_of(named.items, matches)) matched_.insert(rule.pattern.expression());
      rename(named, {rule}, plan_.diagnostics);
    }
    return {checkpoint, std::move(named.items)};
  }

  // Returns whether --include and --exclude select `name`. Also records which patterns match, since
  // the filter does not know the names of a new head.
  bool is_wanted(const std::string& name) {
    for (const auto* patterns : {&recipe_.tensors.include, &recipe_.tensors.exclude}) {
      for (const Pattern& pattern : *patterns) {
        if (pattern.occurs_in(name)) matched_.insert(pattern.expression());
      }
    }
    return filter_.passes(name);
  }

  void add_variant(const Ingredient& input) {
    Variant variant = start_;
    Json task;
    if (input.model) {
      const auto is_wanted = [this](const std::string& name) { return this->is_wanted(name); };
      variant = input.model->path == base_.checkpoint.path
                    ? Variant()
                    : variant_of_model(source_of(*input.model), base_, recipe_.tensors, is_wanted,
                                       plan_.diagnostics);
      task = read_json_if_sound(folder_of(*input.model) / "config.json");
    }
    if (input.adapter) {
      AppliedAdapter applied = apply_adapter(source_of(*input.adapter), base_, std::move(variant));
      plan_.diagnostics.add(applied.diagnostics);
      variant = std::move(applied.variant);
      task = std::move(applied.config);
    }
    variants_.push_back(std::move(variant));
    tasks_.push_back(std::move(task));
  }

  // Decides whether the output still ties its head to its embedding. Each of the two was computed
  // separately from the original matrix. They stay tied if they came out equal in every input, or
  // if the model has no use for a head.
  void settle_tie(const Tie& tie) {
    Place& head = base_.places[tie.head];
    has_head_ = !head.name.empty() || std::ranges::any_of(tasks_, [&](const Json& task) {
      return has_token_head(base_.config, task);
    });
    const auto settle = [&](Variant& variant) {
      const ValuePtr embedding = base_.value_in(variant, tie.embedding);
      if (!has_head_ || same_elements(embedding, base_.value_in(variant, tie.head))) {
        variant[tie.head] = embedding;
      } else {
        changes_.unties_head = true;
      }
    };
    settle(start_);
    std::ranges::for_each(variants_, settle);
    changes_.unties_head =
        changes_.unties_head && (is_wanted(base_.places[tie.embedding].name) ||
                                 is_wanted(head.name.empty() ? "lm_head.weight" : head.name));
    if (changes_.unties_head) head.name = name_for_untied_head(base_, tie, plan_.diagnostics);
  }

  // Gives both names of the head's bias one value, since loaders differ in which name they read.
  void settle_bias(const BiasTie& tie) {
    const auto settle = [&](Variant& variant) {
      const size_t changed = variant.contains(tie.inner) ? tie.inner : tie.outer;
      const ValuePtr bias = base_.value_in(variant, changed);
      variant[tie.inner] = variant[tie.outer] = bias;
    };
    settle(start_);
    std::ranges::for_each(variants_, settle);
  }

  // Returns whether the loader makes the tensor at `place` from a tied one, so that the output need
  // not have the tensor.
  [[nodiscard]] bool is_left_to_loader(size_t place) const {
    const bool is_in_head = (base_.tie && place == base_.tie->head) ||
                            (base_.bias_tie && place == base_.bias_tie->inner);
    return is_in_head && !base_.places[place].entry && !changes_.unties_head;
  }

  [[nodiscard]] Operands operands_at(size_t place) const {
    Operands operands{base_.places[place].name, base_.value_in(start_, place)};
    for (const Variant& variant : variants_)
      operands.inputs.push_back(base_.value_in(variant, place));
    return operands;
  }

  // Tied names are one tensor, so a pattern that matches any of them applies to all.
  bool is_wanted_together(const std::vector<std::string>& names) {
    const auto is_excluded = [&](const std::string& name) {
      return std::ranges::any_of(recipe_.tensors.exclude,
                                 [&](const Pattern& pattern) { return pattern.occurs_in(name); });
    };
    return std::ranges::count_if(names, [&](const std::string& name) { return is_wanted(name); }) >
               0 &&
           std::ranges::none_of(names, is_excluded);
  }

  // Places with the same operands are tied, and get one value.
  void merge_places() {
    std::map<std::pair<ValuePtr, std::vector<ValuePtr>>, size_t> numbers;
    std::vector<std::vector<size_t>> groups;
    for (size_t place = 0; place < base_.places.size(); ++place) {
      Operands operands = operands_at(place);
      if (is_left_to_loader(place) ||
          (!operands.base && std::ranges::count(operands.inputs, nullptr) == std::ssize(variants_)))
        continue;
      const auto [number, is_new] =
          numbers.try_emplace({operands.base, std::move(operands.inputs)}, groups.size());
      (is_new ? groups.emplace_back() : groups[number->second]).push_back(place);
    }
    merged_.resize(base_.places.size());
    bool is_any_wanted = false;
    for (const std::vector<size_t>& group : groups) {
      std::vector<std::string> names;
      for (const size_t place : group) names.push_back(base_.places[place].name);
      Operands operands = operands_at(group.front());
      const bool is_merged = is_wanted_together(names);
      const bool is_changed =
          std::ranges::count(operands.inputs, operands.base) < std::ssize(variants_);
      is_any_wanted = is_any_wanted || (is_merged && is_changed);
      const ValuePtr value = is_merged ? merge_tensor(operands, names) : kept(operands.base);
      for (const size_t place : group) merged_[place] = value;
    }
    if (!is_any_wanted && recipe_.tensors.are_chosen()) {
      fail(ErrorKind::selection,
           "nothing would be merged: --include and --exclude leave out all that the inputs change");
    }
  }

  // Returns a tensor's output dtype: --dtype if given, or else the dtype in the base. A new tensor
  // gets the dtype of the base's largest floating tensor.
  [[nodiscard]] DType dtype_for(const ValuePtr& own) const {
    if (plan_.cast) return *plan_.cast;
    if (const Tensor* tensor = tensor_in(own)) return tensor->dtype();
    if (const auto* low_rank = own ? std::get_if<LowRank>(&own->op) : nullptr)
      return dtype_for(low_rank->base);
    const auto size_of_floats = [](const Place& place) {
      return place.value && family_of(place.value->dtype) == Family::real ? place.value->bytes()
                                                                          : 0;
    };
    const Place& largest = *std::ranges::max_element(base_.places, {}, size_of_floats);
    return size_of_floats(largest) > 0 ? largest.value->dtype : DType::float32;
  }

  [[nodiscard]] ValuePtr kept(const ValuePtr& own) const {
    return own && family_of(own->dtype) == Family::real ? Value::cast_to(dtype_for(own), own) : own;
  }

  ValuePtr merge_tensor(const Operands& operands, const std::vector<std::string>& names) {
    const Recipe::Merging& merging = recipe_.merging;
    const bool ignores_base = merging.script && merging.script->ignores_base;
    const ValuePtr& any = *std::ranges::max_element(
        operands.inputs, {}, [](const ValuePtr& input) { return input != nullptr; });
    const Rule rule = {merging.method, mixer_.mixing_of(names), ignores_base,
                       merging.seed.value_or(0)};
    if (family_of((any ? any : operands.base)->dtype) != Family::real)
      return merge_integers(operands, rule.mixing);
    ValuePtr value = combine(operands, rule, dtype_for(operands.base));
    if (value == operands.base) return value;
    Value named = *value;
    named.name = operands.name;
    named.allows_nan = is_uninitialised(named.name);
    named.is_variance = is_variance(named.name);
    return std::make_shared<Value>(std::move(named));
  }

  // Integers and the like have no change to scale or to trim. They keep the base's values, unless
  // all the inputs agree on other values.
  ValuePtr merge_integers(const Operands& operands, const Mixing& mixing) {
    std::vector<const Tensor*> tensors;
    ValuePtr first;
    for (const ValuePtr& input : operands.inputs) {
      if (input) tensors.push_back(tensor_in(input));
      if (!first) first = input;
    }
    const auto is_as_first = [&](const Tensor* tensor) {
      return same_contents(*tensors.front(), *tensor);
    };
    const bool fits = !operands.base || (first->dtype == operands.base->dtype &&
                                         first->shape == operands.base->shape);
    if (fits && std::ranges::all_of(tensors, is_as_first)) return first;
    const ValuePtr& own = operands.base ? operands.base : first;
    if (family_of(own->dtype) != Family::integer && own->dtype != DType::boolean) {
      fail(ErrorKind::unsupported,
           "{} is {}, and --base merges only real numbers. To keep the base's, name it with "
           "--exclude",
           quote(operands.name), name_of(own->dtype));
    }
    const bool can_be_summed =
        own->dtype != DType::boolean && tensors.size() == mixing.weights.size() &&
        std::ranges::all_of(tensors,
                            [&](const Tensor* tensor) { return tensor->shape() == own->shape; });
    if (recipe_.tensors.integers == Integers::mean && can_be_summed) {
      return Value::sum_of(operands.name, own->dtype, own->shape,
                           {tensors, std::make_shared<Arithmetic>(
                                         Arithmetic::weighted(mixing.weights, mixing.normalize))});
    }
    if (!recipe_.tensors.integers && volume(own->shape) > 1 && !is_random_state(operands.name))
      differing_arrays_.push_back(operands.name);
    return own;
  }

  // Warns if two names that the base stores as one tensor get different values. A loader would tie
  // the names again, and lose one value.
  void check_other_ties() {
    std::map<ValuePtr, size_t> firsts;
    for (size_t place = 0; place < base_.places.size(); ++place) {
      const Place& own = base_.places[place];
      if (!own.value || !merged_[place] || !own.entry) continue;
      const size_t twin = firsts.emplace(own.value, place).first->second;
      const bool is_settled = base_.tie && (place == base_.tie->head || twin == base_.tie->head) &&
                              base_.config.is_object();
      if (is_settled || family_of(own.value->dtype) != Family::real ||
          same_elements(merged_[twin], merged_[place]))
        continue;
      plan_.diagnostics.add(Code::tied_head,
                            "{} and {} are one tensor in the base, but the inputs change them "
                            "differently. A model that ties them will lose one",
                            quote(base_.places[twin].name), quote(own.name));
    }
    if (!differing_arrays_.empty()) {
      plan_.diagnostics.add(Code::integers_differ,
                            "arrays of integers or booleans differ between the inputs, and keep "
                            "the base's values: {}. Say "
                            "what is to become of them with --integers",
                            quote_some(differing_arrays_));
    }
  }

  void note_new_shape(size_t place) {
    const auto& [name, entry, before] = base_.places[place];
    const Shape& shape = merged_[place]->shape;
    if (!before && is_for_labels(name) && !shape.empty()) changes_.labels = shape.front();
    const std::optional<size_t> axis = vocabulary_axis(name);
    if (before && axis && before->shape != shape)
      changes_.vocabulary = {before->shape[*axis], shape[*axis]};
  }

  // Throws unless every table of tokens was resized, since a config has one vocabulary size for all
  // tables.
  void check_tables(uint64_t before, uint64_t after) const {
    for (size_t place = 0; place < base_.places.size(); ++place) {
      const auto& [name, entry, own] = base_.places[place];
      const bool is_other_table =
          own && own->shape.size() == 2 && contains(name, "embed") && !contains(name, "pos");
      const std::optional<size_t> axis = is_other_table ? 0 : vocabulary_axis(name);
      if (!own || !merged_[place] || !axis || *axis >= own->shape.size() ||
          own->shape[*axis] != before || merged_[place]->shape[*axis] == after)
        continue;
      const bool is_unused = is_pretraining_head(name) && changes_.labels;
      if (is_unused) continue;
      fail(ErrorKind::mismatch,
           "the inputs change the vocabulary from {} tokens to {}, but {} would have {}\n  Merge "
           "all the tables of "
           "tokens or none. An adapter holds them if it is saved with save_embedding_layers=True",
           before, after, quote(name), merged_[place]->shape[*axis]);
    }
  }

  // A new tensor in the shape of the embedding may be the tied head under an unknown name. A loader
  // would then overwrite the tensor with the embedding.
  void warn_if_like_head(size_t place) {
    if (!base_.tie || !has_head_ || changes_.unties_head || base_.tokens.head ||
        merged_[place]->shape != merged_[base_.tie->embedding]->shape)
      return;
    plan_.diagnostics.add(Code::tied_head,
                          "the base lacks {}, which has the shape of a head. If that tensor is the "
                          "model's tied head, set tie_word_embeddings to false in the output",
                          quote(base_.places[place].name));
  }

  void describe_output() {
    plan_.weights = base_.weights;
    plan_.keys = base_.weights.keys;
    plan_.values.resize(base_.checkpoint.entries.size());
    std::vector<NamedValue> added;
    bool is_reshaped = false;
    for (size_t place = 0; place < base_.places.size(); ++place) {
      const auto& [name, entry, before] = base_.places[place];
      if (!merged_[place]) continue;
      note_new_shape(place);
      if (!entry) {
        added.push_back({name, merged_[place]});
        warn_if_like_head(place);
      } else if (merged_[place] != before) {
        plan_.values[*entry] = merged_[place];
        is_reshaped = is_reshaped ||
                      merged_[place]->shape != base_.checkpoint.entries[*entry].tensor()->shape();
      }
    }
    if (changes_.vocabulary) check_tables(changes_.vocabulary->first, changes_.vocabulary->second);
    if (!added.empty() || (is_reshaped && !base_.checkpoint.allows_new_shapes())) grow_model(added);
    if (changes_.unties_head) {
      plan_.diagnostics.add(Code::merged,
                            "the inputs change the head and the embedding differently, so the "
                            "output does not tie them");
    }
    if (!changes_.empty() && base_.config.is_object()) {
      changes_.task = tasks_.front();
      plan_.texts["config.json"] = merged_config(base_, changes_, plan_.cast);
    }
    choose_tokenizer();
  }

  // Fills in `plan_.grown_model` with the base's tensors and the `added` tensors. from_pretrained
  // loads a new head only if the other names have the prefix of a model with a head, such as
  // "transformer.", so that prefix is added.
  void grow_model(const std::vector<NamedValue>& added) {
    plan_.grown_model = named_values(base_.checkpoint, plan_.weights, plan_.values);
    const std::string prefix = added.empty() ? "" : base_.missing_prefix();
    for (NamedValue& tensor : plan_.grown_model) tensor.name.insert(0, prefix);
    std::vector<std::string> names;
    for (const NamedValue& tensor : added) {
      plan_.grown_model.push_back(tensor);
      names.push_back(tensor.name);
    }
    if (!names.empty())
      plan_.diagnostics.add(Code::merged, "the output has {}, which the base lacks",
                            quote_some(names));
  }

  // An adapter's folder has the tokenizer and the chat template used in training. A whole model's
  // tokenizer is taken only if the base's tokenizer has too few tokens, because mergekit keeps the
  // base's.
  void choose_tokenizer() {
    std::vector<CheckpointPtr> all = {CheckpointPtr(CheckpointPtr(), &base_.checkpoint)};
    for (const Ingredient& input : inputs_)
      all.push_back(input.adapter ? input.adapter : input.model);
    const std::vector<std::optional<uint64_t>> counts = count_tokens(all);
    const auto most = static_cast<size_t>(std::ranges::max_element(counts) - counts.begin());
    const bool has_grown =
        changes_.vocabulary && changes_.vocabulary->second > changes_.vocabulary->first;
    const bool takes_new_tokens = !base_.tie || is_wanted(base_.places[base_.tie->embedding].name);
    const size_t chosen = most > 0 && takes_new_tokens ? most : 1;
    if ((chosen == most || has_grown || inputs_.front().adapter) && is_folder(all[chosen]->path))
      plan_.tokenizer_folder = all[chosen]->path;
    if (has_grown && is_folder(base_.checkpoint.path) &&
        huggingface::has_tokenizer(base_.checkpoint.path) &&
        (plan_.tokenizer_folder.empty() || !huggingface::has_tokenizer(plan_.tokenizer_folder))) {
      plan_.diagnostics.add(Code::vocabulary,
                            "the vocabulary has grown, but {} has no tokenizer, so the output has "
                            "the base's. Save the "
                            "tokenizer with the new tokens into the output",
                            quote(all[chosen]->path.native()));
    }
  }

  void warn_of_patterns() {
    std::vector<std::string> unmatched = filter_.unmatched();
    for (const Rename& rule : recipe_.tensors.renames)
      unmatched.push_back(rule.pattern.expression());
    for (const std::string& expression : unmatched) {
      if (!matched_.contains(expression))
        plan_.diagnostics.add(Code::unmatched_pattern, "the pattern {} matches no tensor",
                              quote(expression));
    }
  }

  std::span<const Ingredient> inputs_;
  const Recipe& recipe_;
  Mixer mixer_;
  BaseModel base_;
  TensorFilter filter_;
  Plan plan_;
  std::set<std::string> matched_;  // The user's patterns that have matched a name.

  Variant start_;  // The base after its own adapter, which only a mergekit file can specify.
  std::vector<Variant> variants_;
  std::vector<Json> tasks_;       // Each input's config.
  std::vector<ValuePtr> merged_;  // By place. Null for a tensor that is not written anew.
  ConfigChanges changes_;
  bool has_head_ = false;  // Whether the output uses the head that the base ties.
  std::vector<std::string> differing_arrays_;
};

}  // namespace
}  // namespace ckavg::merging

namespace ckavg {

Plan plan_merge(const Ingredient& base, std::span<const Ingredient> inputs, const Recipe& recipe,
                Mixer mixer) {
  return merging::MergePlanner(base, inputs, recipe, std::move(mixer)).run();
}

}  // namespace ckavg
