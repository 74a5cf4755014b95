#include "plan/matching.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "frameworks/spellings.h"
#include "plan/alignment.h"

namespace ckavg {
namespace {

using EntryLookup = std::unordered_map<std::string_view, const Entry*>;

EntryLookup by_name(const Candidates& input) {
  EntryLookup entries;
  for (const auto& [name, index] : input.items) {
    const Entry* entry = &input.checkpoint->entries[index];
    if (entries.emplace(name, entry).first->second == entry) continue;
    fail(ErrorKind::unsupported, "{} has two tensors that are called {}, so they cannot be matched",
         quote(input.checkpoint->path.native()), quote(name));
  }
  return entries;
}

std::vector<std::string> structural_names(const Candidates& input) {
  std::vector<std::string> names;
  for (const Weights::Item& item : input.items) names.push_back(unwrapped_name(item.name));
  return renumbered_layers(std::move(names), input.checkpoint->format.name);
}

bool would_align(const Candidates& donor, Candidates other) {
  Diagnostics ignored;
  try {
    return align_names(donor, other, ignored);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

CounterpartsByEntry MatchedSet::by_entry(const Checkpoint& donor) const {
  CounterpartsByEntry index;
  for (size_t i = 0; i < items.size(); ++i)
    index.emplace(&donor.entries[items[i].entry], &counterparts[i]);
  return index;
}

std::vector<const Entry*> look_up(const Candidates& from, const Candidates& to) {
  const EntryLookup entries = by_name(to);
  std::vector<const Entry*> found;
  for (const Weights::Item& item : from.items) {
    const auto entry = entries.find(item.name);
    found.push_back(entry == entries.end() ? nullptr : entry->second);
  }
  if (to.checkpoint->stores_ties() || std::ranges::count(found, nullptr) == 0) return found;

  std::vector<std::string> identities;
  std::unordered_map<std::string, const Entry*> by_identity;
  for (size_t i = 0; i < found.size(); ++i) {
    const Tensor* tensor = from.checkpoint->entries[from.items[i].entry].tensor();
    identities.push_back(tensor == nullptr ? from.items[i].name : tensor->identity());
    if (found[i] != nullptr) by_identity.emplace(identities.back(), found[i]);
  }
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == nullptr) found[i] = by_identity[identities[i]];
  }
  return found;
}

bool match_by_structure(const Candidates& donor, Candidates& other) {
  if (std::ranges::equal(donor.items, other.items, {}, &Weights::Item::name, &Weights::Item::name))
    return false;
  std::unordered_set<std::string_view> own_names;
  for (const Weights::Item& item : donor.items) own_names.insert(item.name);
  const auto is_shared = [&](const Weights::Item& item) { return own_names.contains(item.name); };
  if (std::ranges::all_of(other.items, is_shared)) return false;

  std::unordered_map<std::string, size_t> places;
  for (std::string& name : structural_names(donor)) {
    if (!places.emplace(std::move(name), places.size()).second) return false;
  }
  std::vector<Weights::Item> renamed;
  for (const std::string& name : structural_names(other)) {
    const auto place = places.extract(name);
    if (!place) return false;
    renamed.push_back({donor.items[place.mapped()].name, other.items[renamed.size()].entry});
  }
  // Only a format that leaves out tied names may have fewer names than the donor.
  if (!places.empty() && other.checkpoint->stores_ties()) return false;
  other.items = std::move(renamed);
  return true;
}

std::vector<std::string> unmatched(const Candidates& from, const std::vector<const Entry*>& found) {
  std::vector<std::string> names;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i] == nullptr) names.push_back(from.items[i].name);
  }
  return names;
}

std::vector<const Entry*> match_names(const Candidates& donor, const Candidates& other) {
  std::vector<const Entry*> found = look_up(donor, other);
  const std::vector<std::string> missing = unmatched(donor, found);
  const std::vector<std::string> extra = unmatched(other, look_up(other, donor));
  if (missing.empty() && extra.empty()) return found;

  std::string message =
      fmt::format("{} does not hold the same tensors as {}", quote(other.checkpoint->path.native()),
                  quote(donor.checkpoint->path.native()));
  if (!missing.empty()) {
    message += fmt::format("\n  it lacks {}: {}", missing.size(), quote_some(missing));
  }
  if (!extra.empty()) {
    message += fmt::format("\n  it has {} extra: {}", extra.size(), quote_some(extra));
  }
  message +=
      "\n  Are they from the same model? To keep the donor's values for some tensors, name them "
      "with --exclude";
  if (would_align(donor, other)) {
    message +=
        "\n  For a base model and its fine-tune, add --align: it matches the rest of the names";
  }
  throw Error(ErrorKind::mismatch, message);
}

}  // namespace ckavg
