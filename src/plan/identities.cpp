#include "plan/identities.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "store/files.h"

namespace ckavg {
namespace {

// Returns the files that hold the input's weights, except lazily opened files.
std::set<const Source*> weight_files_of(const Checkpoint& input) {
  std::set<const Source*> files;
  for (const Entry& entry : input.entries) {
    if (entry.role != Role::weight) continue;
    for (const Tensor& part : entry.parts()) {
      if (part.locate) continue;
      for (const Piece& piece : part.pieces()) files.insert(piece.record->source.get());
    }
  }
  return files;
}

// Returns the files' hashes, or an empty set if any is unknown. Two nonempty results are equal only
// if the files hold the same bytes. A local file has no hash, so its identity on disk is used: the
// Hub's cache stores one file per hash, and links to that file.
std::set<std::string> hashes_of(const std::set<const Source*>& files) {
  std::set<std::string> hashes;
  std::set<std::string_view> labels;
  for (const Source* file : files) {
    if (!labels.insert(file->label()).second) continue;
    const Version& version = file->version();
    const std::string hash =
        version.hash.empty() ? status_of(file->label()).identity : version.hash;
    if (hash.empty()) return {};
    hashes.insert(hash);
  }
  return hashes;
}

}  // namespace

Diagnostics check_identities(std::span<const CheckpointPtr> inputs) {
  Diagnostics found;
  std::map<std::string, const Checkpoint*> by_identity;
  std::map<std::set<std::string>, const Checkpoint*> by_hashes;
  for (const CheckpointPtr& input : inputs) {
    const std::string name = quote(input->path.native());
    const std::set<const Source*> files = weight_files_of(*input);
    const auto [same, is_new] = by_identity.emplace(
        status_of(is_folder(input->path) ? input->path : input->files.front()).identity,
        input.get());
    const auto [twin, is_unlike] = by_hashes.emplace(hashes_of(files), input.get());
    if (!is_new && !same->first.empty()) {
      found.add(Code::same_file, "{} is the same file as {}, and is counted twice", name,
                quote(same->second->path.native()));
    } else if (!is_unlike && !twin->first.empty()) {
      found.add(
          Code::same_hash,
          "the weights of {} have the same hash as those of {}, so one model is counted twice",
          name, quote(twin->second->path.native()));
    }
    if (store_of(input->path).is_from_cache(input->path)) {
      found.add(
          Code::from_cache,
          "the Hub cannot be reached, so {} is read from the local cache, which may be out of "
          "date or lack some of its files",
          name);
    }
    const auto has_no_version = [](const Source* file) { return file->version().tag.empty(); };
    if (store_of(input->path).is_remote() && std::ranges::any_of(files, has_no_version)) {
      found.add(Code::unpinned,
                "the server gives {} no ETag and no date, so it would not show if the file were "
                "replaced while it is read",
                name);
    }
  }
  return found;
}

}  // namespace ckavg
