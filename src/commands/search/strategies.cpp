#include "commands/search/strategies.h"

#include <algorithm>
#include <numeric>

namespace ckavg {

void try_windows(size_t count, size_t budget, const Evaluate& evaluate) {
  for (size_t size = 1; budget-- > 0;
       size = std::min(count, size + std::max<size_t>(size / 4, 1))) {
    Subset window(size);
    std::iota(window.begin(), window.end(), 0);
    evaluate(window);
    if (size == count) return;
  }
}

void try_greedy_soup(size_t count, size_t budget, const Evaluate& evaluate) {
  // Ranking n costs n and adding them n - 1, so a tight budget ranks only the first few.
  std::vector<std::pair<double, size_t>> ranked;
  for (size_t i = 0; i < std::min(count, (budget / 2) + (budget % 2)); ++i) {
    if (const std::optional<double> merit = evaluate({i})) ranked.emplace_back(*merit, i);
  }
  if (ranked.empty()) return;
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<double, size_t>::first);

  double best = ranked.front().first;
  Subset soup = {ranked.front().second};
  for (size_t i = 1; i < ranked.size(); ++i) {
    soup.push_back(ranked[i].second);
    const std::optional<double> merit = evaluate(soup);
    if (merit && *merit >= best) {
      best = *merit;
    } else {
      soup.pop_back();
    }
  }
}

}  // namespace ckavg
