#include "engine/schedule.h"

#include <algorithm>

#include "engine/convert.h"

namespace ckavg {

void ChunkSequence::add(size_t job, uint64_t chunks) {
  if (jobs_.empty() || jobs_.back() != job) {
    jobs_.push_back(job);
    ends_.push_back(total());
  }
  ends_.back() += chunks;
}

ChunkPlace ChunkSequence::locate(uint64_t number) const {
  const auto at = static_cast<size_t>(std::ranges::upper_bound(ends_, number) - ends_.begin());
  return {jobs_[at], number - (at == 0 ? 0 : ends_[at - 1])};
}

void Schedule::add(size_t job, uint64_t chunks, size_t file, bool is_copy) {
  pairs_.resize((file / 2) + 1);
  pairs_.back().at(in_order_ ? 0 : (file + (is_copy ? 1 : 0)) % 2).add(job, chunks);
  order_.add(file / 2, chunks);
}

ChunkPlace Schedule::locate(uint64_t number) const {
  const ChunkPlace pair = order_.locate(number);
  const ChunkSequence& first = pairs_[pair.job][0];
  const ChunkSequence& second = pairs_[pair.job][1];
  // How many of the pair's first `count` chunks are from the first lane.
  const auto share = [&](uint64_t count) {
    return static_cast<uint64_t>(Int128{count} * first.total() / (first.total() + second.total()));
  };
  const uint64_t before = share(pair.chunk);
  return share(pair.chunk + 1) > before ? first.locate(before) : second.locate(pair.chunk - before);
}

}  // namespace ckavg
