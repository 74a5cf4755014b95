#include "commands/search/strategies.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ckavg {

void try_windows(size_t count, size_t budget, const Evaluate& evaluate) {
  std::vector<Candidate> windows;
  for (size_t size = 1; windows.size() < budget;
       size = std::min(count, size + std::max<size_t>(size / 4, 1))) {
    Subset& window = windows.emplace_back(Candidate{Subset(size)}).subset;
    std::iota(window.begin(), window.end(), 0);
    if (size == count) break;
  }
  evaluate(windows);
}

void try_greedy_soup(size_t count, size_t budget, const Evaluate& evaluate) {
  // Ranking n checkpoints takes n evaluations and adding them takes n - 1, so a tight budget ranks
  // only the first few.
  std::vector<Candidate> singles;
  for (size_t i = 0; i < std::min(count, (budget / 2) + (budget % 2)); ++i)
    singles.push_back({{i}});
  std::vector<std::pair<double, size_t>> ranked;
  for (size_t i = 0; const Merit& merit : evaluate(singles)) {
    if (merit) ranked.emplace_back(*merit, i);
    ++i;
  }
  if (ranked.empty()) return;
  std::ranges::stable_sort(ranked, std::greater(), &std::pair<double, size_t>::first);

  double best = ranked.front().first;
  Subset soup = {ranked.front().second};
  for (size_t i = 1; i < ranked.size(); ++i) {
    soup.push_back(ranked[i].second);
    const Merit merit = evaluate({{soup}}).front();
    if (merit && *merit >= best) {
      best = *merit;
    } else {
      soup.pop_back();
    }
  }
}

void try_mixes(std::pair<double, double> range, size_t budget, const Evaluate& evaluate) {
  const auto [low, high] = range;
  std::vector<double> tried;
  std::pair<Merit, double> best;
  const auto try_all = [&](const std::vector<double>& mixes) {
    std::vector<Candidate> batch;
    for (const double exact : mixes) {
      const double mix = std::round(exact * 1e9) / 1e9;  // So that 0.3 is not 0.30000000000000004.
      const bool is_wanted = exact >= range.first && exact <= range.second && tried.size() < budget;
      if (!is_wanted || std::ranges::count(tried, mix) > 0) continue;
      tried.push_back(mix);
      batch.push_back({{0, 1}, mix});
    }
    for (size_t i = 0; const Merit& merit : evaluate(batch)) {
      if (merit > best.first) best = {merit, batch[i].mix.value_or(0)};
      ++i;
    }
  };

  double step = (high - low) / 4;
  try_all({std::clamp(1.0, low, high), low + (2 * step), low, high - step, low + step, high});
  while (best.first && tried.size() < budget && (step /= 2) > 1e-6) {
    try_all({best.second - step, best.second + step});
  }
}

}  // namespace ckavg
