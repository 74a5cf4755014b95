#include "engine/verifier.h"

#include <unordered_set>

namespace ckavg {

void Verifier::expect(const Record& record) {
  const auto [ledger, is_new] = ledgers_.try_emplace(&record);
  if (!is_new) return;
  records_.push_back(&record);
  if (enabled_ && record.crc != Crc::none) {
    ledger->second = std::make_unique<ChecksumLedger>(record.crc, record.size);
  }
}

void Verifier::expect(const Tensor& tensor, const Box& box) {
  for (const Piece& piece : tensor.pieces_near(box)) {
    if (overlap(piece.box, box)) expect(*tensor.located(piece).record);
  }
}

void Verifier::saw(const Record& record, uint64_t offset, std::string_view bytes) {
  ChecksumLedger* ledger = ledgers_.at(&record).get();
  if (ledger == nullptr) return;
  ledger->add(offset, bytes);
  if (const std::optional<uint32_t> total = ledger->total()) record.verify(*total);
}

std::vector<Verifier::Gap> Verifier::gaps() const {
  std::vector<Gap> found;
  for (const Record* record : records_) {
    const ChecksumLedger* ledger = ledgers_.at(record).get();
    if (ledger == nullptr) continue;
    for (const auto& [offset, size] : ledger->gaps()) found.push_back({record, offset, size});
  }
  return found;
}

void Verifier::check_unchanged() const {
  std::unordered_set<const Source*> seen;
  for (const Record* record : records_) {
    if (seen.insert(record->source.get()).second) record->source->check_unchanged();
  }
}

}  // namespace ckavg
