#include "select/member.h"

#include "frameworks/profile.h"

namespace ckavg {
namespace {

std::partial_ordering compare(std::optional<int64_t> a, std::optional<int64_t> b) {
  return a && b ? *a <=> *b : std::partial_ordering::unordered;
}

bool is_ordered(std::partial_ordering order) { return order != std::partial_ordering::unordered; }

}  // namespace

void absorb_copy(Member& kept, Member& copy) {
  kept.facts.metrics.merge(copy.facts.metrics);
  kept.copies.push_back(copy.text);
}

std::partial_ordering compare_stored(const Member& a, const Member& b) {
  if (a.facts.saved_at && b.facts.saved_at) return *a.facts.saved_at <=> *b.facts.saved_at;
  const std::partial_ordering steps = compare(a.facts.step, b.facts.step);
  const std::partial_ordering epochs = compare(a.facts.epoch, b.facts.epoch);
  if (!is_ordered(steps)) {
    const std::partial_ordering counters = compare(a.counter, b.counter);
    return epochs < 0 || epochs > 0 || !is_ordered(counters) ? epochs : counters;
  }
  // A known framework counts steps from the start of training. An unknown script's "step" may
  // restart at each epoch.
  const bool epoch_decides = !a.facts.profile->is_known() && (epochs < 0 || epochs > 0);
  return epoch_decides ? epochs : steps;
}

std::partial_ordering compare_progress(const Member& a, const Member& b) {
  if (a.is_numbered() && b.is_numbered() && a.name.scheme == b.name.scheme) {
    return a.name.order <=> b.name.order;
  }
  if ((a.facts.step && b.facts.step) || (a.facts.saved_at && b.facts.saved_at) ||
      (a.counter && b.counter))
    return compare_stored(a, b);
  const auto step = [](const Member& m) { return m.name.step ? m.name.step : m.facts.step; };
  if (step(a) && step(b)) return compare(step(a), step(b));

  // A name often counts epochs from 1 where the stored epoch counts from 0, so compare the stored
  // epochs if both members have one.
  const std::partial_ordering epochs =
      a.facts.epoch && b.facts.epoch ? compare_stored(a, b) : compare(a.epoch(), b.epoch());
  if (epochs != 0 || !a.is_numbered() || !b.is_numbered()) return epochs;
  // A checkpoint that is named by the epoch alone is the last of that epoch.
  return a.name.step.value_or(a.name.offset) <=> b.name.step.value_or(b.name.offset);
}

}  // namespace ckavg
