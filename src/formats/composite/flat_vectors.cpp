#include "formats/composite/flat_vectors.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {

void FlatVectors::append(PartedFolder::Stored vector) {
  const Shape shape = folder_->share_at(vector).box.extent;
  if (shape.size() != 1) fail_to_fit("another shape than");
  vectors_.push_back({vector, shape.front()});
  left_ = checked_add(left_, shape.front());
}

void FlatVectors::take(const Shape& shape, uint64_t start, uint64_t count,
                       std::vector<PartedFolder::Share>& shares) {
  if (count > left_) fail_to_fit("fewer elements than");
  while (count > 0) {
    skip(0);
    const auto [stored, size] = vectors_[current_];
    for (Box& box : boxes_of_run(shape, start, std::min(count, size - offset_))) {
      const uint64_t taken = volume(box.extent);
      shares.push_back({stored, {{offset_}, {taken}}, std::move(box)});
      offset_ += taken;
      left_ -= taken;
      start += taken;
      count -= taken;
    }
  }
}

void FlatVectors::skip(uint64_t count) {
  count = std::min(count, left_);
  left_ -= count;
  offset_ += count;
  while (current_ < vectors_.size() && offset_ >= vectors_[current_].size) {
    offset_ -= vectors_[current_++].size;
  }
}

void FlatVectors::check_leftover(uint64_t most) const {
  if (left_ > most) fail_to_fit("more elements than");
}

void FlatVectors::fail_to_fit(std::string_view how) const {
  fail(ErrorKind::corrupt,
       "the flat weights in {} have {} its list of parameters calls for. Are its files from one "
       "save?",
       quote(folder_->path.native()), how);
}

uint64_t EqualPieces::piece_size() const {
  return checked_add(volume(shape), ranks->size() - 1) / ranks->size();
}

std::vector<PartedFolder::Share> EqualPieces::operator()(const Box& box) const {
  std::vector<PartedFolder::Share> shares;
  if (volume(box.extent) == 0) return shares;
  uint64_t first = 0;
  uint64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    first = (first * shape[axis]) + box.origin[axis];
    last = (last * shape[axis]) + box.origin[axis] + box.extent[axis] - 1;
  }
  const uint64_t piece = piece_size();
  for (uint64_t rank = first / piece; rank <= last / piece; ++rank) add_shares_of(rank, shares);
  return shares;
}

void EqualPieces::add_shares_of(uint64_t rank, std::vector<PartedFolder::Share>& shares) const {
  const uint64_t start = rank * piece_size();
  if (start >= volume(shape)) return;
  FlatVectors vectors = ranks->at(rank);
  vectors.skip(offset);
  vectors.take(shape, start, std::min(piece_size(), volume(shape) - start), shares);
}

}  // namespace ckavg
