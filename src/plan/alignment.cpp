#include "plan/alignment.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "engine/comparison.h"
#include "frameworks/spellings.h"
#include "model/weight_keys.h"

namespace ckavg {
namespace {

using Names = std::vector<std::string>;

std::string label_of(const Candidates& input) { return quote(input.checkpoint->path.native()); }

void check_distinct(const Candidates& input) {
  std::unordered_set<std::string_view> seen;
  for (const Weights::Item& item : input.items) {
    if (seen.insert(item.name).second) continue;
    fail(ErrorKind::mismatch, "two tensors of {} would both be called {}", label_of(input),
         quote(item.name));
  }
}

Names modern_names(const Candidates& input) {
  Names names;
  for (const Weights::Item& item : input.items) names.push_back(modern_name(item.name));
  return names;
}

// Returns the prefixes that a wrapper might have added: the empty prefix, and every prefix that at
// least a fifth of the names have.
Names likely_prefixes(const Names& names) {
  constexpr int kDeepest = 4;
  std::map<std::string, size_t> counts;
  for (const std::string& name : names) {
    size_t end = 0;
    for (int depth = 0; depth < kDeepest && (end = name.find('.', end)) != std::string::npos;
         ++depth) {
      ++counts[name.substr(0, ++end)];
    }
  }
  Names prefixes = {""};
  for (const auto& [prefix, count] : counts) {
    if (5 * count >= names.size()) prefixes.push_back(prefix);
  }
  return prefixes;
}

// A change of prefix, from `from` to `to`, that may turn another input's names into the donor's.
struct PrefixChange {
  std::string from;
  std::string to;
  size_t matches = 0;

  [[nodiscard]] std::string applied(const std::string& name) const {
    return name.starts_with(from) ? to + name.substr(from.size()) : name;
  }

  // Returns a sort key. More matches rank higher, and then prefixes with fewer segments.
  [[nodiscard]] auto merit() const {
    return std::pair(matches, -std::ranges::count(from + to, '.'));
  }
};

using Places = std::unordered_map<std::string, size_t>;

PrefixChange find_prefix_change(const Places& wanted, const Names& own, const Names& others,
                                const Candidates& other) {
  std::vector<PrefixChange> shifts;
  for (const std::string& from : likely_prefixes(others)) {
    for (const std::string& to : likely_prefixes(own)) {
      PrefixChange& shift = shifts.emplace_back(PrefixChange{from, to});
      for (const std::string& name : others) {
        shift.matches += name.starts_with(from) && wanted.contains(shift.applied(name)) ? 1U : 0U;
      }
    }
  }
  std::ranges::stable_sort(shifts, std::greater(), &PrefixChange::merit);
  if (shifts.size() > 1 && shifts[0].matches > 0 && shifts[0].merit() == shifts[1].merit()) {
    fail(ErrorKind::mismatch,
         "the names in {} fit the donor's as well with {} for {} as with {} for {}. Say which with "
         "--rename",
         label_of(other), quote(shifts[0].to), quote(shifts[0].from), quote(shifts[1].to),
         quote(shifts[1].from));
  }
  return shifts.front();
}

// Returns the names of the weights for which `look_up` found nothing, except optional tensors.
Names unmatched_weights(const Candidates& input, const std::vector<const Entry*>& found) {
  Names names;
  for (size_t i = 0; i < found.size(); ++i) {
    const auto& [name, entry] = input.items[i];
    if (found[i] == nullptr && looks_like_weight(input.checkpoint->entries[entry]) &&
        !is_optional_tensor(name)) {
      names.push_back(name);
    }
  }
  return names;
}

// One file may store a tied head under its own name as well as the embedding's, while another
// stores only the embedding. So an unmatched table of tokens that equals a matched table gets the
// same counterpart. Returns whether any table was matched in this way.
bool match_tied_heads(const Candidates& input, std::vector<const Entry*>& counterparts) {
  std::vector<size_t> tables;
  for (size_t i = 0; i < input.items.size(); ++i) {
    if (vocabulary_axis(input.items[i].name)) tables.push_back(i);
  }
  const auto entry_of = [&](size_t i) -> const Entry& {
    return input.checkpoint->entries[input.items[i].entry];
  };
  bool is_any = false;
  for (const size_t lone : tables) {
    for (const size_t twin : tables) {
      if (counterparts[lone] != nullptr) break;
      if (counterparts[twin] == nullptr || !same_contents(entry_of(lone), entry_of(twin))) continue;
      counterparts[lone] = counterparts[twin];
      is_any = true;
    }
  }
  return is_any;
}

}  // namespace

void rename(Candidates& input, const std::vector<Rename>& rules, Diagnostics& found) {
  for (const Rename& rule : rules) {
    size_t changed = 0;
    for (Weights::Item& item : input.items) {
      const std::string before =
          std::exchange(item.name, rule.pattern.replace(item.name, rule.replacement));
      changed += before != item.name ? 1U : 0U;
    }
    if (changed > 0) {
      found.add(Code::aligned, "{} renames {} of {}", quote(rule.pattern.expression()),
                count_of(changed, "tensor"), label_of(input));
    }
  }
  if (!rules.empty()) check_distinct(input);
}

bool align_names(const Candidates& donor, Candidates& other, Diagnostics& found) {
  const Names own = modern_names(donor);
  const Names others = modern_names(other);
  Places wanted;
  for (size_t i = 0; i < own.size(); ++i) wanted.emplace(own[i], i);
  const PrefixChange shift = find_prefix_change(wanted, own, others, other);
  if (shift.matches == 0 || 2 * shift.matches < std::min(own.size(), others.size())) return false;

  size_t changed = 0;
  std::string example;
  for (size_t i = 0; i < others.size(); ++i) {
    // A head is outside the wrapped model, and has the same name on both sides.
    auto place = wanted.find(shift.applied(others[i]));
    if (place == wanted.end()) place = wanted.find(others[i]);
    if (place == wanted.end() || donor.items[place->second].name == other.items[i].name) continue;
    const std::string& name = donor.items[place->second].name;
    if (changed++ == 0) example = fmt::format("{} for {}", quote(other.items[i].name), quote(name));
    other.items[i].name = name;
  }
  check_distinct(other);
  if (changed > 0) {
    found.add(Code::aligned, "matched {} of {} under another name, such as {}",
              count_of(changed, "tensor"), label_of(other), example);
  }
  return true;
}

Alignment match_aligned(const Candidates& donor, const Candidates& other, Diagnostics& found) {
  Alignment alignment{look_up(donor, other), look_up(other, donor)};
  alignment.has_tied_counterparts = match_tied_heads(donor, alignment.counterparts);
  match_tied_heads(other, alignment.in_donor);
  const std::vector<const Entry*>& counterparts = alignment.counterparts;
  const std::vector<const Entry*>& back = alignment.in_donor;
  if (const Names kept = unmatched(donor, counterparts); !kept.empty()) {
    found.add(Code::aligned, "{} lacks {}, for which the donor's values are kept: {}",
              label_of(other), count_of(kept.size(), "tensor"), quote_some(kept));
  }

  // If the donor has a task head of its own, the pre-training head was replaced on purpose.
  Names lost = unmatched_weights(other, back);
  const Names donors_own = unmatched_weights(donor, counterparts);
  if (!std::ranges::all_of(donors_own, is_pretraining_head))
    std::erase_if(lost, is_pretraining_head);
  if (!lost.empty()) {
    found.add(
        Code::partly_aligned,
        "the output lacks {}, which only {} has. If that is the fine-tune, make it the donor: "
        "list it first, or add --metadata-from last",
        quote_some(lost), label_of(other));
  } else if (const Names dropped = unmatched(other, back); !dropped.empty()) {
    found.add(Code::aligned, "left out {} that only {} has: {}", count_of(dropped.size(), "tensor"),
              label_of(other), quote_some(dropped));
  }
  return alignment;
}

}  // namespace ckavg
