#include "engine/factor_cache.h"

#include <algorithm>

#include "engine/convert.h"

namespace ckavg {

std::vector<float> FactorCache::read_whole(const Tensor& tensor, TensorReader& reader) {
  const Shape& shape = tensor.shape();
  std::vector<float> numbers(volume(shape));
  Buffer bytes;
  decode(tensor.dtype(),
         reader.read(tensor, Box::whole(shape), row_major(shape.size()), bytes).data(),
         std::span(numbers));
  return numbers;
}

void FactorCache::make_room_for(size_t count) {
  const std::scoped_lock lock(mutex_);
  per_chunk_ = std::max(per_chunk_, count);
}

std::shared_ptr<FactorCache::Slot> FactorCache::slot_for(const LowRank& low_rank, uint64_t expert) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(slots_, [&](const std::shared_ptr<Slot>& slot) {
    return slot->low_rank == &low_rank && slot->expert == expert;
  });
  if (found != slots_.end()) {
    slots_.splice(slots_.begin(), slots_, found);
    return slots_.front();
  }
  // The schedule works on two values at a time, and some threads may still be on earlier values.
  constexpr size_t kValues = 5;
  if (slots_.size() >= kValues * per_chunk_) slots_.pop_back();
  const std::shared_ptr<Slot>& slot = slots_.emplace_front(std::make_shared<Slot>());
  slot->low_rank = &low_rank;
  slot->expert = expert;
  return slot;
}

FactorCache::Floats FactorCache::floats_of(const Tensor& tensor, TensorReader& reader) {
  std::unique_lock lock(mutex_);
  if (Floats known = tensors_[&tensor].lock()) return known;
  lock.unlock();
  const Floats read = std::make_shared<const std::vector<float>>(read_whole(tensor, reader));
  lock.lock();
  tensors_[&tensor] = read;
  return read;
}

std::shared_ptr<const FactorCache::Factors> FactorCache::get(const LowRank& low_rank,
                                                             uint64_t expert, uint64_t columns,
                                                             TensorReader& reader) {
  const std::shared_ptr<Slot> slot = slot_for(low_rank, expert);
  const std::scoped_lock lock(slot->mutex);
  if (slot->factors) return slot->factors;

  Factors factors;
  for (const Update& update : low_rank.updates) factors.rank += update.rank;
  const uint64_t panels = (columns + panel_width_ - 1) / panel_width_;
  factors.panels.resize(panels * factors.rank * panel_width_);
  uint64_t place = 0;  // The index along the concatenated rank of all the updates.
  for (const Update& update : low_rank.updates) {
    const Factor& right = update.right;
    factors.lefts.push_back(floats_of(*update.left.from, reader));
    const std::vector<float>& numbers =
        *factors.rights.emplace_back(floats_of(*right.from, reader));
    for (uint64_t k = 0; k < update.rank; ++k, ++place) {
      const float* from =
          &numbers[right.offset + (expert * right.expert_step) + (k * right.rank_step)];
      for (uint64_t panel = 0, column = 0; panel < panels; ++panel) {
        float* to = &factors.panels[((panel * factors.rank) + place) * panel_width_];
        for (const uint64_t end = std::min(columns, column + panel_width_); column < end; ++column)
          *to++ = from[column * right.step];
      }
    }
  }
  return slot->factors = std::make_shared<const Factors>(std::move(factors));
}

}  // namespace ckavg
