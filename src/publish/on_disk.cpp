#include "publish/on_disk.h"

#include <sys/stat.h>

#include <algorithm>

#include "base/fail.h"
#include "engine/engine.h"
#include "formats/open.h"
#include "store/files.h"
#include "store/local/staging.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

// Files may vanish at any moment here, which is no error.
std::vector<fs::path> files_of(const fs::path& checkpoint) {
  std::vector<fs::path> files;
  for (const fs::path& path : paths_of_checkpoint(checkpoint)) {
    if (is_file(path)) files.push_back(path);
    std::error_code error;
    for (fs::recursive_directory_iterator entry(path, error), end; !error && entry != end;
         entry.increment(error)) {
      if (is_file(entry->path())) files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace

std::optional<Stamp> stamp_of(const fs::path& checkpoint) {
  std::optional<Stamp> stamp;
  for (const fs::path& file : files_of(checkpoint)) {
    struct stat status{};
    if (::stat(file.c_str(), &status) != 0) continue;
    const Stamp before = stamp.value_or(Stamp());
    stamp = {before.size + static_cast<uint64_t>(status.st_size),
             std::max(before.modified,
                      (status.st_mtim.tv_sec * 1'000'000'000) + status.st_mtim.tv_nsec)};
  }
  return stamp;
}

std::string fingerprint_of(const fs::path& checkpoint) {
  constexpr uint64_t kSamples = 16;
  constexpr uint64_t kSampleSize = 4096;
  constexpr uint64_t kTailSize = uint64_t{256} << 10U;
  const std::vector<fs::path> files = files_of(checkpoint);
  uint64_t total = 0;
  uint32_t sum = 0;
  for (const fs::path& path : files) {
    const SourcePtr file = open_input(path);
    const uint64_t tail = file->size() - std::min(file->size(), kTailSize);
    // Not CRC32: over bytes that end in their own CRC32, as zip records do, that is a constant.
    for (uint64_t i = 0; i < kSamples && tail > 0; ++i) {
      sum = checksum(Crc::crc32c, file->read(tail / kSamples * i, kSampleSize), sum);
    }
    sum = checksum(Crc::crc32c, file->read(tail, file->size() - tail), sum);
    total += file->size();
  }
  return files.empty() ? std::string() : fmt::format("{}-{:08x}", total, sum);
}

std::optional<std::string> find_damage(const fs::path& checkpoint, const RunOptions& options) {
  try {
    const CheckpointPtr opened = open_checkpoint(checkpoint);
    Verifier verifier(true);
    for (const Entry& entry : opened->entries) {
      for (const Tensor& part : entry.parts()) verifier.expect(part, Box::whole(part.shape()));
    }
    finish_verifying(verifier, options);
    return std::nullopt;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::corrupt) throw;
    return error.what();
  }
}

void remove_checkpoint(const fs::path& checkpoint) {
  for (const fs::path& path : paths_of_checkpoint(checkpoint)) {
    std::error_code error;
    if (fs::is_directory(fs::symlink_status(path))) {
      // Moved away first, so that a kill cannot leave half a folder under the checkpoint's name.
      const Staging bin(path, false);
      fs::rename(path, bin.path(), error);
    } else {
      fs::remove(path, error);
    }
    if (error) fail_system("delete", path.native(), error.value());
  }
}

fs::path place_of(const fs::path& path) {
  const fs::path named = path.has_filename() ? path : path.parent_path();
  if (named.filename() == "." || named.filename() == "..") return resolved(named);
  return resolved(named.parent_path()) / named.filename();
}

}  // namespace ckavg
