#include "store/object/place.h"

#include <algorithm>

#include "base/text.h"
#include "store/object/pieces.h"

namespace ckavg::objects {
namespace {

struct Found {
  std::optional<Version> object;
  Listing below;
};

Found find(const Place& place, Depth depth) {
  Found found;
  try {
    const auto object = place.key.empty() ? std::nullopt : place.bucket.head(place.key);
    if (object) found.object = object->version;
  } catch (const Forbidden&) {  // NOLINT(bugprone-empty-catch)
    // The response to HEAD has no body that could give the reason, so leave the error to the
    // listing.
  }
  // Hadoop marks a folder with an empty object of its name.
  if (found.object && found.object->size > 0) return found;
  try {
    found.below = place.bucket.list(place.prefix(), depth);
  } catch (const Forbidden&) {
    if (!place.bucket.has_had_success()) throw;
  } catch (const Error& error) {
    if (error.cause() != Cause::missing) throw;
  }
  if (!found.below.objects.empty()) found.object.reset();
  return found;
}

}  // namespace

bool is_file_name(const std::string& name) {
  return std::ranges::none_of(split(name, '/'), [](const std::string& word) {
    return is_one_of(word, {"", ".", "..", kPublishingLease, kPiecesFolder}) ||
           word.starts_with(kStagingStem);
  });
}

Status Place::as_file(const Version& version) const {
  return {.kind = Status::Kind::file, .version = version, .identity = url()};
}

Status Place::as_folder() const { return {.kind = Status::Kind::folder, .identity = url()}; }

Status Place::examine() const {
  const Found found = find(*this, Depth::first_object);
  if (found.object) return as_file(*found.object);
  return !found.below.objects.empty() || (key.empty() && bucket.has_had_success()) ? as_folder()
                                                                                   : Status();
}

PlaceContents Place::survey() const {
  Found found = find(*this, Depth::all_below);
  if (found.object) return {.files = {{"", *found.object}}};
  const std::string staging = std::string(kStagingStem).append(kStagingVersion);
  PlaceContents survey;
  for (auto& [name, version] : found.below.objects) {
    if (is_file_name(name)) {
      survey.files.emplace(name, std::move(version));
    } else if (name.starts_with(staging) && is_file_name(name.substr(name.find('/') + 1))) {
      survey.staged.emplace(name, std::move(version));
    } else if (contains(name, kPiecesFolder)) {
      survey.pieces.emplace(name, std::move(version));
    }
  }
  return survey;
}

}  // namespace ckavg::objects
