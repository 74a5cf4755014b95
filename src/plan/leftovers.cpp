#include "plan/leftovers.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/tensor_names.h"
#include "frameworks/weights.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

bool is_floating_attribute(const Entry& entry) {
  return entry.role == Role::attribute && entry.tensor() != nullptr &&
         family_of(entry.tensor()->dtype()) == Family::real;
}

// Tells whether an entry of the donor differs in another input. If all inputs agree, as on a frozen
// teacher, the donor's values are already the average.
class Differences {
 public:
  Differences(std::span<const CheckpointPtr> inputs, const Checkpoint& donor)
      : inputs_(inputs), donor_(donor) {}

  bool exist_in(const Entry& own) {
    index_inputs();
    return std::ranges::any_of(others_, [&](const auto& entries) {
      const auto other = entries.find(own.name);
      return differ(own, other == entries.end() ? nullptr : other->second);
    });
  }

 private:
  // Builds the index on first use, because most checkpoints have no leftovers.
  void index_inputs() {
    if (!others_.empty()) return;
    for (const CheckpointPtr& input : inputs_) {
      if (input.get() == &donor_) continue;
      auto& entries = others_.emplace_back();
      for (const Entry& entry : input->entries) entries.emplace(entry.name, &entry);
    }
  }

  static bool differ(const Entry& own, const Entry* other) {
    const bool is_attribute = own.role == Role::attribute;
    if (other == nullptr) return !is_attribute;
    if (own.tensor() != nullptr && other->tensor() != nullptr &&
        own.tensor()->shape() != other->tensor()->shape()) {
      // A vector that grows is a log, and an attribute that changes its shape is a cache.
      return own.tensor()->shape().size() > 1 && !is_attribute;
    }
    return !same_contents(own, *other);
  }

  std::span<const CheckpointPtr> inputs_;
  const Checkpoint& donor_;
  std::vector<std::unordered_map<std::string_view, const Entry*>> others_;
};

bool is_repeated(const Checkpoint& donor, const Entry& entry) {
  return std::ranges::any_of(donor.side_files, [&](const SideFile& file) {
    return file.is_for_resuming && entry.name.starts_with(file.key);
  });
}

// Returns whether the entry is in a side file that the output omits because the file was not
// averaged. The format reports such a file itself.
bool is_left_out(const Checkpoint& donor, const Entry& entry,
                 const std::vector<std::string>& taken_keys) {
  return std::ranges::any_of(donor.side_files, [&](const SideFile& file) {
    return file.needs_averaging && entry.name.starts_with(file.key) &&
           std::ranges::count(taken_keys, file.key) == 0;
  });
}

// Returns the --key options that the warning recommends. --key turns off the detection of the
// model, so the options must name the averaged sets too.
std::string options_for_all(std::vector<std::string> keys,
                            const std::vector<std::string>& left_over) {
  constexpr size_t kMostToSpellOut = 12;
  keys.insert(keys.end(), left_over.begin(), left_over.end());
  if (keys.size() > kMostToSpellOut) return key_options(keys);
  for (std::string& key : keys) key = key_options({key});
  return join(keys, " ");
}

}  // namespace

Diagnostics account_for_leftovers(std::span<const CheckpointPtr> inputs, const Checkpoint& donor,
                                  const std::vector<bool>& taken,
                                  const std::vector<std::string>& taken_keys, AveragedSets sets,
                                  bool user_chose) {
  const Profile& profile = recognise(donor.path, donor.metadata);
  const bool is_dropped = sets == AveragedSets::weights_alone;
  Differences differences(inputs, donor);
  std::vector<std::string> keys;
  std::unordered_set<std::string> settled;  // Keys that are in the warning, or need none.
  for (size_t i = 0; i < donor.entries.size(); ++i) {
    const Entry& entry = donor.entries[i];
    if (taken[i] || !(looks_like_weight(entry) || is_floating_attribute(entry))) continue;
    const std::string key = selecting_key(entry);
    if (settled.contains(key) || is_bookkeeping(entry, profile)) continue;

    // A set that the user left out needs no warning, unless the framework's loader would read that
    // set instead of the average.
    const bool is_preferred = !profile.preferred_key.empty() && key == profile.preferred_key;
    const bool is_expected =
        is_dropped ? user_chose || is_preferred || entry.role == Role::attribute ||
                         is_repeated(donor, entry)
                   : (user_chose && !is_preferred) || is_left_out(donor, entry, taken_keys);
    if (is_expected) {
      settled.insert(key);
    } else if (is_dropped || (differences.exist_in(entry) && !is_recomputed(entry, donor))) {
      settled.insert(key);
      keys.push_back(key);
    }
  }

  Diagnostics found;
  if (keys.empty()) return found;
  const bool names_preferred = std::ranges::count(keys, profile.preferred_key) > 0;
  found.add(
      Code::weights_not_averaged,
      "the weights under {} are not averaged, and {}{}. To average them too, name every set: {}",
      quote_some(keys), is_dropped ? "are not in the output" : "keep the donor's values",
      names_preferred ? ", which the framework's loader reads in place of the average" : "",
      options_for_all(taken_keys, keys));
  return found;
}

}  // namespace ckavg
