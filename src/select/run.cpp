#include "select/run.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "base/order.h"
#include "base/text.h"
#include "select/candidates.h"
#include "select/counter.h"
#include "select/run_order.h"
#include "select/scores.h"
#include "select/series.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

class Scanner {
 public:
  Scanner(Run run, const Selection& selection, CheckpointCache& cache)
      : run_(std::move(run)), selection_(selection), cache_(cache) {}

  Run scan() && {
    keep_one_series(run_, selection_, cache_);
    std::vector<Member> unnumbered;
    std::vector<Chain> chains = take_chains(unnumbered);
    const auto lacks_step = [](const Member& m) {
      return !m.facts.step && !m.facts.numbers.empty();
    };
    needs_counter_ = std::ranges::any_of(unnumbered, lacks_step);
    for (Chain& chain : chains) open_what_matters(chain);
    if (!run_.profile->is_known()) {
      std::vector<Member*> others;
      for (std::vector<Member>* list : {&unnumbered, &run_.outsiders}) {
        for (Member& member : *list) {
          cache_.open(member);
          others.push_back(&member);
        }
      }
      find_counter(chains, others);
    }
    put_in_order(std::move(chains), std::move(unnumbered), run_, cache_);
    for (std::vector<Member>* list : {&run_.unplaced, &run_.outsiders}) {
      std::vector<Member> left;
      for (Member& member : *list) {
        if (!is_accounted_for(member, left)) left.push_back(std::move(member));
      }
      *list = std::move(left);
    }
    run_.unopened = unopened_.size();
    // The steps of a watched run name its averages, so they must not change as the run grows.
    if (!run_.profile->is_known() && !cache_.is_ready && selection_.pattern.empty())
      resolve_unit_of_bounds(run_, selection_);
    if (uses_metric(selection_) || !selection_.last) add_metrics_of_run();
    if (uses_metric(selection_)) add_scores(run_, selection_);
    return std::move(run_);
  }

 private:
  // Moves the numbered members into chains, one for each folder and naming scheme, and returns the
  // chains longest first. Moves the other members to `unnumbered`.
  std::vector<Chain> take_chains(std::vector<Member>& unnumbered) {
    std::map<std::pair<std::string, std::string>, Chain> by_scheme;
    for (Member& member : run_.members) {
      Chain& list =
          member.is_numbered() ? by_scheme[{member.folder, member.name.scheme}] : unnumbered;
      list.push_back(std::move(member));
    }
    std::vector<Chain> chains;
    for (auto& [scheme, chain] : by_scheme) {
      // At equal steps a name without "best" sorts first, and is kept if the two are copies.
      std::ranges::stable_sort(chain, [](const Member& a, const Member& b) {
        return a.name.order != b.name.order ? a.name.order < b.name.order
                                            : a.name.says_best < b.name.says_best;
      });
      chains.push_back(std::move(chain));
    }
    std::ranges::stable_sort(chains, std::greater(), &Chain::size);
    return chains;
  }

  // Whether --since or --until may mean a stored step, and not the number in a name.
  bool may_bound_stored_steps(Member& newest) {
    if ((!selection_.until && !selection_.since) || newest.name.step || run_.profile->is_known())
      return false;
    cache_.open(newest);
    const bool is_named_by_step =
        newest.facts.step && newest.name.count && *newest.facts.step - 1 <= newest.name.count;
    return !is_named_by_step && !newest.facts.numbers.empty();
  }

  // Returns whether the names alone determine the selection, so that most of the chain need not be
  // opened.
  bool names_can_choose(Chain& chain) {
    const Name& name = chain.front().name;
    if (may_bound_stored_steps(chain.back())) return false;
    return selection_.last && !uses_metric(selection_) && selection_.min_gap == 0 &&
           name.doubt.empty() && (!selection_.until || name.step || name.count);
  }

  [[nodiscard]] bool is_too_new(const Member& member) const {
    return selection_.until &&
           (member.name.step ? member.name.step : member.name.count) > selection_.until;
  }

  // Opens the newest checkpoints that the selection can take, and one more to check their order
  // against.
  void open_newest(Chain& chain) {
    int64_t steps = 0;
    const Member* newer = nullptr;
    for (Member& member : std::views::reverse(chain)) {
      if (is_too_new(member)) continue;
      const bool is_new_step = newer == nullptr || newer->name.order != member.name.order;
      // Identifying the stored number that is the step needs a few more checkpoints: see counter.h.
      if (is_new_step && steps > *selection_.last && (!needs_counter_ || steps >= 6)) return;
      cache_.open(member);
      if (member.facts.is_average || member.facts.is_unfinished) continue;
      steps += is_new_step ? 1 : 0;
      newer = &member;
    }
  }

  // Opens the most recently modified checkpoint and its successor, unless it is the chain's newest.
  // A shorter second training in the same folder would end there. Modification times prove nothing,
  // since copying resets them, but they show where to look.
  void open_where_another_training_would_end(Chain& chain) {
    std::vector<int64_t> times;
    for (const Member& member : chain) times.push_back(modified_time(member.path));
    const auto last_written = static_cast<size_t>(std::ranges::max_element(times) - times.begin());
    if (times[last_written] == times.back()) return;
    // Files that were written within one tick of the clock have the same time.
    size_t end = last_written;
    while (times[end + 1] == times[last_written]) ++end;
    chain[end].is_written_late = true;
    cache_.open(chain[end]);
    cache_.open(chain[end + 1]);
  }

  void open_what_matters(Chain& chain) {
    const auto opened = [&] {
      Chain some;
      std::ranges::copy_if(chain, std::back_inserter(some), [](const Member& member) {
        return member.is_open() && !member.facts.is_average && !member.facts.is_unfinished;
      });
      return some;
    };
    open_where_another_training_would_end(chain);
    if (names_can_choose(chain)) {
      open_newest(chain);
      // The number in a name may be a slot that is reused in rotation. The first name then holds a
      // later step than the last name, so open the first too.
      const Facts& newest = chain.back().facts;
      if (chain.front().name.count && (newest.step || newest.epoch || newest.counter))
        cache_.open(chain.front());
    }
    if (const Chain some = opened();
        !names_can_choose(chain) || find_contradiction(some) != some.end()) {
      cache_.open_all(chain);
    }
    for (const Member& member : chain) {
      if (member.facts.is_average) run_.pass_over(member, "earlier averages");
      if (member.facts.is_unfinished) run_.pass_over(member, "saves that are not finished");
      if (!member.is_open()) unopened_.push_back(member);
    }
    chain = opened();
  }

  // Returns the members of which `stray` may be a copy. In a long run, returns only the newest few
  // and the few whose modification times are closest to the stray's.
  std::vector<Member*> likely_originals(const Member& stray) {
    constexpr size_t kShortRun = 60;
    constexpr size_t kFew = 3;
    std::vector<Member*> all;
    for (Member& member : std::views::reverse(run_.members)) all.push_back(&member);
    for (Member& member : std::views::reverse(unopened_)) all.push_back(&member);
    if (all.size() <= kShortRun) return all;
    const int64_t written = modified_time(stray.path);
    std::vector<int64_t> gaps;
    for (const Member* member : all)
      gaps.push_back(std::abs(modified_time(member->path) - written));
    std::vector<Member*> likely(all.begin(), all.begin() + kFew);
    for (const size_t i :
         order_by(all.size(), [&](size_t j) { return gaps[j]; }) | std::views::take(kFew)) {
      likely.push_back(all[i]);
    }
    return likely;
  }

  // Returns whether `stray` is an average, another model or a copy, and so cannot affect the
  // choice. Records the reason in the run.
  bool is_accounted_for(Member& stray, std::vector<Member>& other_strays) {
    cache_.open(stray);
    if (stray.facts.is_average) run_.pass_over(stray, "earlier averages");
    if (stray.facts.is_average || stray.problem) return stray.facts.is_average;
    std::vector<Member*> originals = likely_originals(stray);
    const size_t members = originals.size();
    for (Member& other : other_strays | std::views::take(8)) originals.push_back(&other);
    for (size_t i = 0; i < originals.size(); ++i) {
      if (originals[i]->folder != stray.folder) continue;
      const Likeness likeness = cache_.compare(*originals[i], stray);
      if (likeness == Likeness::other_model && i == 0 && members > 0) {
        run_.pass_over(stray, "another model");
        return true;
      }
      if (likeness != Likeness::same) continue;
      absorb_copy(*originals[i], stray);
      if (!run_.profile->is_known())
        run_.pass_over(stray, "copies of a checkpoint that is counted once");
      return true;
    }
    return false;
  }

  void add_metrics_of_run() {
    if (run_.profile->read_metrics == nullptr || run_.members.empty()) return;
    MetricsByNumber by_number;
    try {
      by_number = run_.profile->read_metrics(run_.members.back().path.parent_path());
    } catch (const Error& error) {
      if (uses_metric(selection_) || is_failure_to_read(error)) throw;
      run_.diagnostics.add(Code::passed_over, "passed over the run's metrics: {}", error.what());
    }
    for (Member& member : run_.members) {
      const std::optional<int64_t> number =
          member.name.epoch ? member.name.epoch : member.name.step;
      const auto found = number ? by_number.find(*number) : by_number.end();
      if (found == by_number.end()) continue;
      for (const auto& [metric, value] : found->second) {
        if (member.facts.metrics.emplace(metric, value).second)
          member.score_sources[metric] = "the framework's record of the run";
      }
    }
  }

  Run run_;
  const Selection& selection_;
  CheckpointCache& cache_;
  std::vector<Member> unopened_;
  bool needs_counter_ = false;
};

}  // namespace

Diagnostics Run::findings() const {
  Diagnostics found = diagnostics;
  for (const auto& [reason, names] : passed_over) {
    found.add(Code::passed_over, "passed over {}: {}", reason, quote_some(names, 5));
  }
  return found;
}

Run scan_run(const std::vector<fs::path>& inputs, const Selection& selection,
             CheckpointCache& cache) {
  return Scanner(find_candidates(inputs, selection.pattern, cache), selection, cache).scan();
}

}  // namespace ckavg
