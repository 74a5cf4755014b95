#include "engine/verifier.h"

namespace ckavg {

void Verifier::expect(const SourcePtr& source) {
  if (known_sources_.insert(source.get()).second) sources_.push_back(source);
}

void Verifier::expect(const RecordPtr& record) {
  expect(record->source);
  if (!enabled_ || record->crc == Crc::none) return;
  if (ledgers_.try_emplace(record.get(), record->crc, record->size).second) {
    records_.push_back(record);
  }
}

void Verifier::expect(const Tensor& tensor, const Box& box) {
  for (const Piece& piece : tensor.pieces_near(box)) {
    if (overlap(piece.box, box)) expect(tensor.located(piece).record);
  }
}

void Verifier::saw(const Record& record, uint64_t offset, std::string_view bytes) {
  const auto found = ledgers_.find(&record);
  if (found == ledgers_.end()) return;
  ChecksumLedger& ledger = found->second;
  ledger.add(offset, bytes);
  if (const std::optional<uint32_t> total = ledger.total()) record.verify(*total);
}

std::vector<Verifier::Gap> Verifier::gaps() const {
  std::vector<Gap> found;
  for (const RecordPtr& record : records_) {
    for (const auto& [offset, size] : ledgers_.at(record.get()).gaps()) {
      found.push_back({record.get(), offset, size});
    }
  }
  return found;
}

void Verifier::check_unchanged() const {
  for (const SourcePtr& source : sources_) source->check_unchanged();
}

}  // namespace ckavg
