#include "engine/verifier.h"

#include <algorithm>
#include <string>

#include "base/fail.h"
#include "base/text.h"
#include "store/fetch.h"

namespace ckavg {

void Verifier::expect(const SourcePtr& source) {
  if (known_sources_.insert(source.get()).second) sources_.push_back(source);
}

void Verifier::expect(const RecordPtr& record) {
  expect(record->source);
  if (!enabled_ || record->crc == Crc::none) return;
  Entry*& entry = entry_of_[record.get()];
  if (entry == nullptr) entry = &entries_.emplace_back(record);
}

void Verifier::expect(const Tensor& tensor, const Box& box) {
  for (const Piece& piece : tensor.pieces_near(box)) {
    if (overlap(piece.box, box)) expect(tensor.located(piece).record);
  }
}

Verifier::Entry* Verifier::find(const Record* record) const {
  const auto found = entry_of_.find(record);
  return found == entry_of_.end() ? nullptr : found->second;
}

void Verifier::saw(const Record& record, uint64_t offset, std::string_view bytes) {
  Entry* entry = find(&record);
  if (entry == nullptr) return;
  entry->ledger.add(offset, bytes);
  const std::optional<uint32_t> total = entry->ledger.total();
  if (!total) return;
  std::unique_lock lock(groups_mutex_);
  const Group* group = entry->group;
  const bool is_group_wrong = group != nullptr && group->is_complete_and_wrong();
  lock.unlock();
  if (is_group_wrong) group->name_the_damage();
  if (group == nullptr) record.verify(*total);
}

Verifier::Claim Verifier::claim(std::span<const RecordPart> parts) {
  const auto lead = std::ranges::find_if(
      parts, [&](const RecordPart& part) { return find(part.record) != nullptr; });
  if (lead == parts.end()) return {};
  std::vector<Entry*> entries;  // Null for a part that does not lie as the leading part does.
  for (const auto& [record, offset, size] : parts) {
    Entry* entry = find(record);
    const bool is_alike = entry != nullptr && offset == lead->offset && size == lead->size &&
                          record->size == lead->record->size && record->crc == lead->record->crc;
    entries.push_back(is_alike ? entry : nullptr);
  }
  const uint32_t zeros = checksum_of_zeros(lead->record->crc, lead->size);

  const std::scoped_lock lock(groups_mutex_);
  Group* group = find(lead->record)->group;
  if (group == nullptr) group = form_group(entries);
  if (group == nullptr) return {};
  ++group->open_claims;
  Claim claim{group, lead->offset, lead->size, group->checksum.kind(), group->checksum.overhang(),
              {}};
  for (Entry* entry : entries) {
    // A ledger refuses bytes that it already has, so no byte is counted twice.
    const bool is_claimed = entry != nullptr && entry->group == group &&
                            entry->ledger.add_known(lead->offset, lead->size, zeros);
    claim.places.push_back(is_claimed ? std::optional(entry->place) : std::nullopt);
  }
  return claim;
}

// Returns null if too few of the entries are free to join.
Verifier::Group* Verifier::form_group(std::span<Entry* const> entries) {
  // With fewer records, making the overlay costs more than their own checksums.
  constexpr ptrdiff_t kFewestMembers = 3;
  const auto is_free = [](const Entry* entry) {
    return entry != nullptr && entry->group == nullptr;
  };
  if (std::ranges::count_if(entries, is_free) < kFewestMembers) return nullptr;
  const Record& first = *(*std::ranges::find_if(entries, is_free))->record;
  Group& group = groups_.emplace_back(Group{.checksum = JointChecksum(first.crc, first.size)});
  for (Entry* entry : entries) {
    if (!is_free(entry)) continue;
    entry->group = &group;
    entry->place = group.checksum.add_record();
    group.members.push_back(entry);
  }
  return &group;
}

void Verifier::settle(const Claim& claim, uint32_t overlay_checksum) {
  Group& group = *claim.group;
  std::unique_lock lock(groups_mutex_);
  group.checksum.add(claim.offset, claim.size, overlay_checksum);
  --group.open_claims;
  const bool is_wrong = group.is_complete_and_wrong();
  lock.unlock();
  if (is_wrong) group.name_the_damage();
}

bool Verifier::Group::is_complete_and_wrong() const {
  if (open_claims > 0) return false;
  std::vector<uint32_t> differences;
  for (const Entry* member : members) {
    const std::optional<uint32_t> total = member->ledger.total();
    if (!total) return false;
    differences.push_back(*total ^ member->record->checksum);
  }
  return !checksum.matches(differences);
}

// A joint checksum cannot tell which record is damaged, so each is read again.
void Verifier::Group::name_the_damage() const {
  std::string bytes;
  for (const Entry* member : members) {
    const Record& record = *member->record;
    uint32_t found = 0;
    for (uint64_t done = 0; done < record.size; done += bytes.size()) {
      bytes.resize(std::min(kLargestRead, record.size - done));
      record.source->read(record.offset + done, bytes);
      found = ckavg::checksum(record.crc, bytes, found);
    }
    record.verify(found);
  }
  for (const Entry* member : members) member->record->source->check_unchanged();
  fail(ErrorKind::io,
       "record {} of one of the inputs failed its checksum, and passed when it was read again. "
       "Run the command again, and check the disk, the network and the memory if this recurs",
       quote(members.front()->record->name));
}

std::vector<RecordPart> Verifier::gaps() const {
  std::vector<RecordPart> found;
  for (const Entry& entry : entries_) {
    for (const auto& [offset, size] : entry.ledger.gaps()) {
      found.push_back({entry.record.get(), offset, size});
    }
  }
  return found;
}

void Verifier::check_unchanged() const {
  for (const SourcePtr& source : sources_) source->check_unchanged();
}

}  // namespace ckavg
