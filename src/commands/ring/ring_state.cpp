#include "commands/ring/ring_state.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "codec/json.h"
#include "publish/on_disk.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kVersion = 1;
constexpr auto kStatusNames =
    std::to_array<std::string_view>({"current", "abandoned", "expired", "unannounced"});

[[noreturn]] void reject(std::string_view what) {
  fail(ErrorKind::corrupt,
       "the ring's state is damaged: {}. Delete it to start afresh, which deletes no checkpoint",
       what);
}

// JSON holds only Unicode, and a path may be any bytes.
std::string escape_path(const fs::path& path) {
  std::string escaped;
  for (const char c : path.native()) {
    const auto byte = static_cast<unsigned char>(c);
    escaped += byte >= 0x80 || c == '%' ? fmt::format("%{:02X}", byte) : std::string(1, c);
  }
  return escaped;
}

fs::path unescape_path(const Json& fields, std::string_view field) {
  const std::vector<std::string> parts = split(text_at(fields, field).value_or(""), '%');
  std::string path = parts.front();
  for (auto part = parts.begin() + 1; part != parts.end(); ++part) {
    if (part->size() < 2 || part->find_first_not_of("0123456789ABCDEF") < 2) {
      reject("a path is malformed");
    }
    path += static_cast<char>(std::stoi(part->substr(0, 2), nullptr, 16)) + part->substr(2);
  }
  if (path.empty() || path.find('\0') != std::string::npos) reject("a path is missing");
  return path;
}

Tracked parse_tracked(const Json& fields, const fs::path& folder) {
  const fs::path relative = unescape_path(fields, "path");
  const std::optional<int64_t> epoch = integer_at(fields, "epoch");
  const std::optional<std::string> fingerprint = text_at(fields, "fingerprint");
  const auto status = std::ranges::find(kStatusNames, text_at(fields, "status").value_or(""));
  if (!epoch || !fingerprint || status == kStatusNames.end()) reject("an entry lacks a field");
  return {(folder / relative).lexically_normal(),
          {*epoch, integer_at(fields, "offset").value_or(Position::kEnd)},
          *fingerprint,
          static_cast<Tracked::Status>(status - kStatusNames.begin())};
}

OrderedJson list_to_json(const std::vector<Tracked>& list, const fs::path& folder) {
  OrderedJson entries = OrderedJson::array();
  for (const auto& [path, position, fingerprint, status] : list) {
    entries.push_back({{"path", escape_path(path.lexically_relative(folder))},
                       {"epoch", position.epoch},
                       {"offset", position.offset == Position::kEnd ? OrderedJson()
                                                                    : OrderedJson(position.offset)},
                       {"fingerprint", fingerprint},
                       {"status", kStatusNames.at(static_cast<size_t>(status))}});
  }
  return entries;
}

}  // namespace

bool Tracked::is_intact() const {
  return !fingerprint.empty() && fingerprint_of(path) == fingerprint;
}

RingState RingState::parse(std::string_view text) {
  Json stored;
  try {
    stored = parse_json(text);
  } catch (const Error& error) {
    reject(error.what());
  }
  const std::optional<int64_t> version = integer_at(stored, "version");
  if (!version || *version < 1) reject("it has no version");
  if (*version > kVersion) {
    fail(ErrorKind::unsupported, "the ring's state has version {}, so a newer ckavg wrote it",
         *version);
  }
  const fs::path folder = unescape_path(stored, "folder").lexically_normal();
  if (!folder.is_absolute()) reject("its folder is not an absolute path");
  const auto parse_list = [&](std::string_view name) {
    if (!at_path(stored, name).is_array()) reject("a list is missing");
    std::vector<Tracked> list;
    for (const Json& fields : at_path(stored, name)) list.push_back(parse_tracked(fields, folder));
    return list;
  };
  return {text_at(stored, "command").value_or(""), folder, parse_list("checkpoints"),
          parse_list("averages")};
}

void RingState::move_to(const fs::path& new_folder) {
  if (new_folder == folder) return;
  // If the old folder still has a ring, this one is a copy, and may delete nothing of the
  // original's.
  const bool is_copy = stamp_of(folder / kFileName).has_value();
  for (auto* list : {&checkpoints, &averages}) {
    for (Tracked& item : *list) {
      const fs::path relative = item.path.lexically_relative(folder);
      Tracked moved = item;
      moved.path = (new_folder / relative).lexically_normal();
      // What lies outside the folder may have stayed behind.
      if (is_copy || *relative.begin() != ".." || moved.is_intact()) item = std::move(moved);
    }
  }
  folder = new_folder;
}

std::string RingState::to_json() const {
  return to_text({{"version", kVersion},
                  {"command", command},
                  {"folder", escape_path(folder)},
                  {"checkpoints", list_to_json(checkpoints, folder)},
                  {"averages", list_to_json(averages, folder)}},
                 1) +
         '\n';
}

}  // namespace ckavg
