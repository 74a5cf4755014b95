#include "plan/matcher.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/quantisation.h"
#include "frameworks/tensor_names.h"
#include "plan/alignment.h"

namespace ckavg {
namespace {

template <typename Passes>
Candidates filtered(Candidates input, const Passes& passes) {
  std::erase_if(input.items, [&](const Weights::Item& item) {
    const Entry& entry = input.checkpoint->entries[item.entry];
    return entry.role == Role::bookkeeping || is_serialised_state(entry) || !passes(item.name);
  });
  return input;
}

void note_quantised(const Checkpoint& input, const Weights& weights, MatchedSet& set) {
  for (const auto& [entry, scheme] : find_quantised(input, weights)) {
    set.quantised.emplace(&input.entries[entry], scheme);
  }
}

// A quantised weight has codes and scales that a plain weight lacks. --align would skip the codes
// and scales, and so average only the biases and the norms, or mix codes with real weights.
void refuse_unmatched_codes(const Candidates& input, const std::vector<const Entry*>& counterparts,
                            const Candidates& other, const MatchedSet& set) {
  for (size_t i = 0; i < counterparts.size(); ++i) {
    const auto scheme = set.quantised.find(&input.checkpoint->entries[input.items[i].entry]);
    if (counterparts[i] != nullptr || scheme == set.quantised.end()) continue;
    fail(ErrorKind::unsupported,
         "{} is part of a quantised weight ({}) in {}, and {} lacks it\n  --align cannot mix "
         "quantised weights with others. Use an unquantised release of the model",
         quote(input.items[i].name), scheme->second, quote(input.checkpoint->path.native()),
         quote(other.checkpoint->path.native()));
  }
}

// With --align, a tensor that some input lacks is taken out of the set, and keeps the donor's
// values unless --missing says otherwise.
MatchedSet without_partly_missing(MatchedSet set, Missing missing, Diagnostics& found) {
  MatchedSet shared = {.quantised = std::move(set.quantised),
                       .has_tied_counterparts = set.has_tied_counterparts};
  std::vector<std::string> in_several;
  for (size_t i = 0; i < set.items.size(); ++i) {
    const auto lacking = std::ranges::count(set.counterparts[i], nullptr);
    if (lacking == 0) {
      shared.items.push_back(std::move(set.items[i]));
      shared.counterparts.push_back(std::move(set.counterparts[i]));
    } else if (lacking + 1 == std::ssize(set.counterparts[i])) {
      continue;
    } else if (missing == Missing::mean) {
      shared.partial.emplace_back(std::move(set.items[i]), std::move(set.counterparts[i]));
    } else {
      in_several.push_back(set.items[i].name);
    }
  }
  if (!in_several.empty()) {
    found.add(Code::partly_aligned,
              "several inputs have {}, but not all do, so they keep the donor's values. For the "
              "mean of those inputs, add --missing mean",
              quote_some(in_several));
  }
  return shared;
}

}  // namespace

Matcher::Matcher(std::span<const CheckpointPtr> inputs, size_t donor,
                 const Recipe::Tensors& options)
    : inputs_(inputs), donor_(*inputs[donor]), donor_index_(donor), options_(options) {}

// Inputs with the same names and dtypes as the donor are quantised just where the donor is, so only
// the other inputs need to be searched for codes.
void Matcher::add_input(const Checkpoint& input, const Weights& weights,
                        const std::vector<const Entry*>& found, MatchedSet& set) const {
  set.counterparts.resize(set.items.size());
  bool is_like_donor = !options_.align && !options_.are_chosen();
  for (size_t i = 0; i < found.size(); ++i) {
    set.counterparts[i].push_back(found[i]);
    const Tensor* own = donor_.entries[set.items[i].entry].tensor();
    const Tensor* other = found[i] != nullptr ? found[i]->tensor() : nullptr;
    if (own != nullptr && other != nullptr && own->dtype() != other->dtype()) is_like_donor = false;
  }
  if (&input != &donor_ && !is_like_donor) note_quantised(input, weights, set);
}

MatchedSet Matcher::match(const Weights& own, const FindSet& find, TensorFilter& filter) const {
  const auto passes = [&](const std::string& name) {
    return filter.passes_in(own.keys.front(), name);
  };
  const Candidates all = {&donor_, own.items};
  const Candidates chosen = filtered(all, passes);
  MatchedSet set = {.items = chosen.items};
  note_quantised(donor_, own, set);
  for (const CheckpointPtr& input : inputs_) {
    const Weights weights = find(*input);
    Candidates other = {input.get(), weights.items};
    match_by_structure(all, other);
    add_input(*input, weights, match_names(chosen, filtered(std::move(other), passes)), set);
  }
  return set;
}

Candidates Matcher::in_donors_names(const Weights& own, Candidates other,
                                    Diagnostics& found) const {
  rename(other, options_.renames, found);
  if (match_by_structure({&donor_, own.items}, other)) {
    found.add(
        Code::aligned,
        "the names in {} differ from the donor's only by a wrapper's prefix or by the numbers "
        "of the layers, and are matched",
        quote(other.checkpoint->path.native()));
  }
  if (!options_.align || align_names({&donor_, own.items}, other, found)) return other;
  fail(ErrorKind::mismatch,
       "--align finds too few tensors that {} shares with {}. Their names are like {} and {}. If "
       "they are one model, say how they match with --rename",
       quote(other.checkpoint->path.native()), quote(donor_.path.native()),
       quote(other.items.empty() ? "" : other.items.front().name),
       quote(own.items.empty() ? "" : own.items.front().name));
}

// Warns of a --rename that matches nothing. A rule may be meant for only one of the inputs, or for
// the names that an earlier rule has made.
void Matcher::check_renames(const FindSet& find, Diagnostics& found) const {
  if (options_.renames.empty()) return;
  std::vector<std::string> names;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (i == donor_index_) continue;
    for (const Weights::Item& item : find(*inputs_[i]).items) names.push_back(item.name);
  }
  for (const Rename& rule : options_.renames) {
    if (std::ranges::none_of(
            names, [&](const std::string& name) { return rule.pattern.occurs_in(name); })) {
      found.add(Code::unmatched_pattern,
                "--rename {} matches no tensor of the inputs other than the donor",
                quote(rule.pattern.expression()));
    }
    for (std::string& name : names) name = rule.pattern.replace(name, rule.replacement);
  }
}

MatchedSet Matcher::match_model(const TensorFilter& filter, const FindSet& find,
                                Diagnostics& found) const {
  const Weights& own = filter.model();
  const auto passes = [&](const std::string& name) { return filter.passes(name); };
  const Candidates chosen = filtered({&donor_, own.items}, passes);
  MatchedSet set = {.items = chosen.items};
  note_quantised(donor_, own, set);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Weights weights = find(*inputs_[i]);
    Candidates other = {inputs_[i].get(), weights.items};
    if (i != donor_index_) other = in_donors_names(own, std::move(other), found);
    other = filtered(std::move(other), passes);
    if (!options_.align) {
      add_input(*inputs_[i], weights, match_names(chosen, other), set);
      continue;
    }
    const Alignment alignment = match_aligned(chosen, other, found);
    add_input(*inputs_[i], weights, alignment.counterparts, set);
    set.has_tied_counterparts = set.has_tied_counterparts || alignment.has_tied_counterparts;
    refuse_unmatched_codes(chosen, alignment.counterparts, other, set);
    refuse_unmatched_codes(other, alignment.in_donor, chosen, set);
  }
  check_renames(find, found);
  return without_partly_missing(std::move(set), options_.missing, found);
}

}  // namespace ckavg
