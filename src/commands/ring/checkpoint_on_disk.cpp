#include "commands/ring/checkpoint_on_disk.h"

#include <fmt/ranges.h>

#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "frameworks/weights.h"
#include "store/files.h"

namespace ckavg {
namespace {

std::vector<RecordPtr> records_of(const EntriesByName& weights) {
  std::vector<RecordPtr> records;
  std::set<const Record*> seen;
  for (const auto& [name, entry] : weights) {
    for (const Tensor& part : entry->parts()) {
      for (const Piece& piece : part.pieces()) {
        if (seen.insert(piece.record.get()).second) records.push_back(piece.record);
      }
    }
  }
  return records;
}

// Returns a digest of the checkpoint's weights. If the format stores checksums, those are used and
// no tensor data is read.
std::string digest_weights(const Checkpoint& checkpoint, const RunOptions& options) {
  const EntriesByName weights = weights_by_name(checkpoint);
  std::vector<RecordPtr> unchecked = records_of(weights);
  std::erase_if(unchecked, [](const RecordPtr& record) { return record->crc != Crc::none; });
  std::unordered_map<const Record*, uint32_t> computed;
  for (const uint32_t sum : checksums_of(unchecked, Crc::crc32, options)) {
    computed.emplace(unchecked[computed.size()].get(), sum);
  }
  std::string text;
  for (const auto& [name, entry] : weights) {
    for (const Tensor& part : entry->parts()) {
      text += fmt::format("{} {} {}", name, name_of(part.dtype()), part.shape());
      for (const Piece& piece : part.pieces()) {
        const Record& record = *piece.record;
        text += fmt::format(" {} {} {}\n", piece.offset, piece.strides,
                            record.crc == Crc::none ? computed.at(&record) : record.checksum);
      }
    }
  }
  return digest_of(text);
}

}  // namespace

CheckpointOnDisk::CheckpointOnDisk(Location path, const RunOptions& options)
    : path_(std::move(path)), options_(&options), files_(path_), versions_(files_.versions()) {}

void CheckpointOnDisk::stat_weight_files() {
  if (!weight_versions_.empty()) return;
  const CheckpointPtr checkpoint = open_checkpoint(path_, Scope::weights);
  std::set<std::string> versions;
  for (const RecordPtr& record : records_of(weights_by_name(*checkpoint))) {
    const Version& version = record->source->version();
    modified_ = std::max(modified_, version.modified);
    versions.insert(fmt::format("{} {} {}", version.size, version.modified, version.tag));
  }
  weight_versions_ = digest_of(fmt::format("{}", versions));
}

int64_t CheckpointOnDisk::modified() {
  stat_weight_files();
  return modified_;
}

const std::string& CheckpointOnDisk::weight_versions() {
  stat_weight_files();
  return weight_versions_;
}

const std::string& CheckpointOnDisk::weights() {
  if (weights_.empty())
    weights_ = digest_weights(*open_checkpoint(path_, Scope::weights), *options_);
  return weights_;
}

Tracked CheckpointOnDisk::describe() {
  return {
      .path = place_of(path_), .versions = versions_, .weights = weights(), .modified = modified()};
}

bool CheckpointOnDisk::has_weights_of(const Tracked& recorded) {
  if (files_.empty()) return false;
  if (versions_ == recorded.versions) return true;
  try {
    if (!recorded.weights.empty()) return weights() == recorded.weights;
    // Version 1 of the state has only a fingerprint of all the files. A folder also matches if the
    // files that hold its weights are no newer than the entry.
    return files_.read_fingerprint() == recorded.fingerprint ||
           (is_folder(path_) && place_of(path_) == recorded.path &&
            modified() <= recorded.modified);
  } catch (const Error& error) {
    const bool says_nothing =
        is_no_fault_of_the_file(error) || (error.kind() == ErrorKind::io && is_still_current());
    if (says_nothing) throw;
    return false;
  }
}

bool CheckpointOnDisk::is_unchanged_since(const Tracked& recorded) const {
  if (files_.empty()) return false;
  if (versions_ == recorded.versions) return true;
  if (!recorded.contents.empty()) return files_.read_contents(*options_) == recorded.contents;
  return !recorded.fingerprint.empty() && files_.modified() <= recorded.modified &&
         files_.read_fingerprint() == recorded.fingerprint;
}

std::optional<std::string> CheckpointOnDisk::find_damage() const {
  try {
    const CheckpointPtr opened = open_checkpoint(path_);
    Verifier verifier(true);
    for (const Entry& entry : opened->entries) {
      for (const Tensor& part : entry.parts()) verifier.expect(part, Box::whole(part.shape()));
    }
    finish_verifying(verifier, *options_);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::corrupt) throw;
    return error.what();
  }
}

}  // namespace ckavg
