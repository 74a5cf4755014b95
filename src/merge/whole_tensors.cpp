#include "merge/whole_tensors.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/meaning.h"
#include "frameworks/quantisation.h"
#include "frameworks/renamings.h"
#include "frameworks/spellings.h"
#include "frameworks/tensor_names.h"
#include "frameworks/token_tables.h"
#include "plan/vocabulary.h"

namespace ckavg::merging {
namespace {

// Returns `place` if the tensor fits there. For a head with a different number of labels, first
// discards the base's value. Throws for any other mismatch.
size_t place_for_shape(const Source& source, const std::string& name, const Tensor& tensor,
                       size_t place, BaseModel& base) {
  const ValuePtr own = base.places[place].value;
  if (!own) return place;
  const bool is_same_kind = family_of(own->dtype) == family_of(tensor.dtype());
  if (is_same_kind &&
      (own->shape == tensor.shape() || differ_in_vocabulary(name, own->shape, tensor.shape())))
    return place;
  const bool has_other_labels =
      own->shape.size() == tensor.shape().size() && !own->shape.empty() &&
      std::equal(own->shape.begin() + 1, own->shape.end(), tensor.shape().begin() + 1);
  if (is_same_kind && has_other_labels && is_for_labels(name)) return base.add(name);
  fail(ErrorKind::mismatch,
       "{} is {} {} in {}, but {} {} in the base {}\n  Was it trained from this base? To keep the "
       "base's values "
       "for it, name it with --exclude",
       quote(name), name_of(tensor.dtype()), to_string(tensor.shape()), source.label(),
       name_of(own->dtype), to_string(own->shape), quote(base.checkpoint.path.native()));
}

// Returns the place of a table of tokens that equals `tensor`, among the places in `variant`.
// Compares the base's tensors if `is_in_base`, and otherwise the variant's. Some files store such a
// table once, and others under each tied name.
std::optional<size_t> equal_table(const Tensor& tensor, const BaseModel& base,
                                  const Variant& variant, bool is_in_base) {
  for (const auto& [place, value] : variant) {
    const ValuePtr& other = is_in_base ? base.places[place].value : value;
    const Copy* copy = other ? std::get_if<Copy>(&other->op) : nullptr;
    if (copy != nullptr && vocabulary_axis(base.places[place].name) &&
        same_contents(*copy->from, tensor))
      return place;
  }
  return std::nullopt;
}

// Sets `variant[place]` to the variant's value for a place that the base ties to `place`. Returns
// false if there is no such value.
bool follow_tie(size_t place, const BaseModel& base, Variant& variant) {
  const Place& own = base.places[place];
  const auto twin = std::ranges::find_if(
      variant, [&](const auto& item) { return base.places[item.first].value == own.value; });
  if (twin != variant.end()) {
    variant[place] = twin->second;
    return true;
  }
  if (!vocabulary_axis(own.name)) return false;
  const std::optional<size_t> table =
      equal_table(*std::get<Copy>(own.value->op).from, base, variant, true);
  if (table) variant[place] = variant.at(*table);
  return table.has_value();
}

}  // namespace

std::string Source::label() const { return quote(checkpoint.path.native()); }

void fail_no_place_in_base(const Source& source, const std::vector<std::string>& names,
                           const BaseModel& base, std::string_view more_advice) {
  fail(ErrorKind::mismatch,
       "the base {} has no place for {}, of {}\n  Was it trained from this base? The base's names "
       "are like "
       "{}. If the two only spell them differently, say how with --rename{}",
       quote(base.checkpoint.path.native()), quote_some(names), source.label(),
       quote(base.weights.items[base.weights.items.size() / 2].name), more_advice);
}

std::vector<std::string> place_whole_tensors(const Source& source,
                                             const std::vector<Weights::Item>& items,
                                             const NameTest& is_new, BaseModel& base,
                                             Variant& variant) {
  std::vector<const Weights::Item*> strays;
  std::map<size_t, std::string> claims;
  const auto put = [&](size_t place, const std::string& name, const Tensor& tensor) {
    const auto [claim, is_first] = claims.emplace(place, name);
    const auto* before = is_first ? nullptr : std::get_if<Copy>(&variant.at(place)->op);
    if (before != nullptr && !same_contents(*before->from, tensor)) {
      fail(ErrorKind::mismatch, "{} and {} of {} differ, and both stand for the base's {}",
           quote(claim->second), quote(name), source.label(), quote(base.places[place].name));
    }
    variant[place] = base.copy_of(name, tensor);
  };
  for (const Weights::Item& item : items) {
    const Entry& entry = source.checkpoint.entries[item.entry];
    if (entry.role == Role::bookkeeping || is_serialised_state(entry)) continue;
    const std::optional<size_t> place = base.find(item.name);
    const Entry* own = place ? base.entry_at(*place) : nullptr;
    if (entry.tensor() == nullptr || (own != nullptr && own->tensor() == nullptr)) {
      if (own != nullptr && same_contents(entry, *own)) continue;
      fail(ErrorKind::unsupported,
           "{} of {} differs from the base's, and one of the two is not an array of plain numbers",
           quote(item.name), source.label());
    }
    if (place) {
      put(place_for_shape(source, item.name, *entry.tensor(), *place, base), item.name,
          *entry.tensor());
    } else {
      strays.push_back(&item);
    }
  }
  std::vector<std::string> unplaced;
  for (const auto* item : strays) {
    const std::string& name = item->name;
    const Tensor& tensor = *source.checkpoint.entries[item->entry].tensor();
    if (vocabulary_axis(name) && equal_table(tensor, base, variant, false)) continue;
    // A second head of tokens would be the base's own head, under a name that ckavg does not know.
    if (is_token_head(name) ? !base.tokens.head : is_in_task_head(name) || is_new(name)) {
      put(base.add(name), name, tensor);
    } else if (!is_optional_tensor(name)) {
      unplaced.push_back(name);
    }
  }
  return unplaced;
}

Variant variant_of_model(const Source& source, BaseModel& base, const Recipe::Tensors& options,
                         const NameTest& is_wanted, Diagnostics& found) {
  const auto quantised = find_quantised(source.checkpoint, {.items = source.items});
  if (!quantised.empty()) {
    fail(ErrorKind::unsupported,
         "{} is quantised ({}), so it has no change from the base. Use its 16-bit weights",
         source.label(), quantised.begin()->second);
  }
  std::vector<Weights::Item> items;
  std::ranges::copy_if(source.items, std::back_inserter(items), [&](const Weights::Item& item) {
    const std::optional<size_t> place = base.find(item.name);
    return is_wanted(place ? base.places[*place].name : item.name);
  });
  Variant variant;
  // A layer at the top of the model, such as "projection.weight", is a head by any name.
  const auto is_at_top = [](const std::string& name) {
    return std::ranges::count(name, '.') == 1 && !is_token_embedding(name);
  };
  const std::vector<std::string> unplaced =
      place_whole_tensors(source, items, is_at_top, base, variant);
  const auto has_entry = [&](const auto& item) {
    return base.places[item.first].entry.has_value();
  };
  if (!unplaced.empty() &&
      (!options.align || std::cmp_less(std::ranges::count_if(variant, has_entry), unplaced.size())))
    fail_no_place_in_base(source, unplaced, base,
                          options.align ? "" : ". To leave them out, add --align");
  if (!unplaced.empty())
    found.add(Code::partly_aligned, "the output lacks {}, which {} has and the base does not",
              quote_some(unplaced), source.label());

  std::vector<std::string> lacking;
  for (size_t place = 0; place < base.places.size(); ++place) {
    const auto& [name, entry, value] = base.places[place];
    if (!value || variant.contains(place) || follow_tie(place, base, variant) || !entry) continue;
    const bool is_needed = family_of(value->dtype) == Family::real &&
                           base.checkpoint.entries[*entry].role == Role::weight &&
                           !is_optional_tensor(name) && !is_pretraining_head(name) &&
                           !is_for_labels(name);
    if (is_needed && is_wanted(name)) lacking.push_back(name);
  }
  // An input that ties its head has changed the head along with the embedding, whether or not the
  // base ties the two.
  const Json config = read_json_if_sound(folder_of(source.checkpoint) / "config.json");
  const TokenPlaces& tokens = base.tokens;
  if (at_path(config, "tie_word_embeddings") == true && tokens.head && tokens.embedding &&
      variant.contains(*tokens.embedding)) {
    variant.try_emplace(*tokens.head, variant.at(*tokens.embedding));
  }
  if (!lacking.empty() && !options.align) {
    fail(ErrorKind::mismatch,
         "{} lacks {}, which the base {} has\n  Was it trained from this base? To take its change "
         "there as "
         "zero, add --align",
         source.label(), quote_some(lacking), quote(base.checkpoint.path.native()));
  }
  if (!lacking.empty())
    found.add(Code::aligned, "{} lacks {}, so its change there is zero", source.label(),
              quote_some(lacking));
  return variant;
}

}  // namespace ckavg::merging
