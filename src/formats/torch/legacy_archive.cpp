// torch.save before 1.6, with no alignment and no checksums:
//
//   five pickles       a magic number, 1001, system facts, the object, the list of storage keys
//   for each key       an 8-byte count of elements, then their raw bytes

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/torch/archive.h"
#include "formats/torch/tensor_nodes.h"
#include "store/fetch.h"

namespace ckavg::pytorch {
namespace {

constexpr std::string_view kMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kMagicAsText = "L119547037146038801333356L\n";  // At protocol 1.
constexpr const char* kPreamble = "preamble";

// Reads the pickle at `position`, and advances `position` past it. Nothing states a pickle's
// length, so the parse is retried with a larger window until the pickle fits.
pickle::Graph read_pickle(const Source& source, uint64_t& position) {
  const uint64_t available = source.size() - position;
  for (uint64_t window = std::min(uint64_t{32} << 10U, available);;) {
    try {
      pickle::Parsed parsed = pickle::read(source.read(position, window));
      position += parsed.size;
      return std::move(parsed.graph);
    } catch (const EndOfBytes& end) {
      if (end.missing > available - window) throw;
      limits::kPickleBytes.check(window + end.missing);
      window = std::min({(4 * window) + end.missing, available, limits::kPickleBytes.most});
    }
  }
}

RecordPtr record_between(const SourcePtr& source, std::string name, uint64_t start, uint64_t end) {
  source->check_range(start, end - start);
  return std::make_shared<Record>(Record{source, std::move(name), start, end - start});
}

using Storages = std::map<std::string_view, StorageId>;

// Predicts where each storage's 8-byte count lies, so that all the counts can be prefetched at
// once. Each count determines the offset of the next, but the main pickle has the same counts.
std::vector<Span> predict_count_spans(const Source& source, uint64_t position,
                                      const pickle::Graph& keys, const Storages& storages) {
  std::vector<Span> counts;
  for (const pickle::Update& item : keys[keys.root].updates()) {
    const auto storage = storages.find(keys[item.value].text());
    if (storage == storages.end()) break;
    counts.push_back({&source, position, 8});
    position += 8 + (storage->second.count * size_of(storage->second.dtype));
  }
  return counts;
}

}  // namespace

bool is_legacy(std::string_view head) {
  if (head.starts_with(kMagicAsText)) return true;
  // Protocols 4 and 5 put a frame header before the magic number.
  return head.starts_with('\x80') && contains(head.substr(0, 11 + kMagic.size()), kMagic);
}

Archive read_legacy(const SourcePtr& source) {
  Archive archive{.legacy = true};
  uint64_t position = 0;
  for (int i = 0; i < 3; ++i) read_pickle(*source, position);
  archive.extras[kPreamble] = record_between(source, kPreamble, 0, position);

  const uint64_t pickle_start = position;
  const pickle::Graph graph = read_pickle(*source, position);
  archive.pickle = record_between(source, "pickle", pickle_start, position);
  Storages mentioned;
  for (const StorageId& storage : reachable_storages(graph))
    mentioned.emplace(storage.key, storage);

  const pickle::Graph keys = read_pickle(*source, position);
  limits::kTensors.check(keys[keys.root].updates().size());
  const Fetch counts(predict_count_spans(*source, position, keys, mentioned));
  std::map<std::string, RecordPtr, std::less<>> storages;
  for (const pickle::Update& item : keys[keys.root].updates()) {
    const std::string key(keys[item.value].text());
    const auto storage = mentioned.find(key);
    if (storage == mentioned.end()) {
      fail(ErrorKind::corrupt, "it lists the storage {}, which nothing uses", quote(key));
    }
    const auto count = ByteReader(source->read(position, 8), "a count").read<uint64_t>();
    const uint64_t start = position + 8;
    position = checked_add(start, checked_multiply(count, size_of(storage->second.dtype)));
    if (!storages.emplace(key, record_between(source, key, start, position)).second) {
      fail(ErrorKind::corrupt, "it lists the storage {} twice", quote(key));
    }
  }
  archive.find_storage = [storages = std::move(storages)](std::string_view key) {
    const auto found = storages.find(key);
    return found == storages.end() ? nullptr : found->second;
  };
  return archive;
}

OutputFile lay_out_legacy(const Archive& donor, const RecordPtr& pickle,
                          std::vector<OutputStorage> storages) {
  std::ranges::sort(storages, {}, &OutputStorage::key);
  pickle::Graph keys;
  keys.root = keys.add_object(pickle::Kind::list);
  for (const OutputStorage& storage : storages) {
    keys.edit_updates(keys.root).push_back(
        {pickle::Update::Op::append, 0, keys.add_text(storage.key)});
  }

  OutputFile file;
  std::vector<std::string> preceding(1);  // The literal bytes just before each range.
  const auto add_range = [&](const Content& content) {
    file.ranges.push_back({file.size, content});
    file.size = checked_add(file.size, size_of(content));
    preceding.emplace_back();
  };
  const auto add_bytes = [&](const std::string& bytes) {
    preceding.back() += bytes;
    file.size += bytes.size();
  };
  add_range(donor.extras.at(kPreamble));
  add_range(pickle);
  add_bytes(pickle::write(keys));
  for (const OutputStorage& storage : storages) {
    std::string count;
    put<uint64_t>(count, size_of(storage.content) / storage.element_size);
    add_bytes(count);
    add_range(storage.content);
  }
  file.frame = [last = preceding.back()](const OutputFile& self, const Layout& /*all*/) {
    return std::vector<Patch>{{self.size - last.size(), last}};
  };
  file.frame_range = [preceding = std::move(preceding)](size_t number, const Range& range) {
    return std::vector<Patch>{{range.offset - preceding[number].size(), preceding[number]}};
  };
  return file;
}

}  // namespace ckavg::pytorch
