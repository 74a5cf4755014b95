#include "commands/ring/ring_state.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "codec/json.h"
#include "store/files.h"

namespace ckavg {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kVersion = 2;
constexpr auto kStatusNames = std::to_array<std::string_view>(
    {"current", "abandoned", "expired", "unannounced", "pending", "spared"});

[[noreturn]] void reject(std::string_view what) {
  fail(ErrorKind::corrupt,
       "the ring's state is damaged: {}. Delete it to start afresh, which deletes no checkpoint",
       what);
}

// Percent-encodes a path, because JSON holds only Unicode and a path may be any bytes.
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

// A path in the same store as the save folder is stored relative to that folder, so that the two
// can be moved together.
Location relative_to(const Location& folder, const Location& path) {
  return &store_of(path) == &store_of(folder) ? path.lexically_relative(folder) : path;
}

Location parse_location(const Json& fields, std::string_view field, const Location& folder) {
  const Location stored = unescape_path(fields, field);
  return absolute_normal(is_url(stored) ? stored : folder / stored);
}

Tracked parse_tracked(const Json& fields, const Location& folder) {
  const std::optional<int64_t> epoch = integer_at(fields, "epoch");
  const auto status = std::ranges::find(kStatusNames, text_at(fields, "status").value_or(""));
  if (!epoch || status == kStatusNames.end()) reject("an entry lacks a field");

  // Leaves room to increment without overflow.
  constexpr int64_t kLargestNumber = int64_t{1} << 60U;

  return {.path = parse_location(fields, "path", folder),
          .position = {*epoch, integer_at(fields, "offset").value_or(Position::kEnd)},
          .status = static_cast<Tracked::Status>(status - kStatusNames.begin()),
          .versions = text_at(fields, "versions").value_or(""),
          .contents = text_at(fields, "contents").value_or(""),
          .weights = text_at(fields, "weights").value_or(""),
          .fingerprint = text_at(fields, "fingerprint").value_or(""),
          .modified = integer_at(fields, "modified").value_or(0),
          .number = std::min(integer_at(fields, "number").value_or(0), kLargestNumber),
          .link = fields.contains("link") ? parse_location(fields, "link", folder) : Location(),
          .running = text_at(fields, "running").value_or(""),
          .recipe = text_at(fields, "recipe").value_or(""),
          .step = integer_at(fields, "step"),
          .step_before = integer_at(fields, "step_before"),
          .is_borrowed = at_path(fields, "borrowed") == true,
          .score = number_at(fields, "score")};
}

OrderedJson to_json(const Tracked& item, const Location& folder) {
  const auto [epoch, offset] = item.position;
  OrderedJson entry = {{"path", escape_path(relative_to(folder, item.path))},
                       {"epoch", epoch},
                       {"offset", offset == Position::kEnd ? OrderedJson() : OrderedJson(offset)},
                       {"status", name_of(item.status)}};
  if (!item.versions.empty()) entry["versions"] = item.versions;
  if (!item.contents.empty()) entry["contents"] = item.contents;
  if (!item.weights.empty()) entry["weights"] = item.weights;
  if (!item.fingerprint.empty()) entry["fingerprint"] = item.fingerprint;
  if (item.modified != 0) entry["modified"] = item.modified;
  if (item.number != 0) entry["number"] = item.number;
  if (!item.link.empty()) entry["link"] = escape_path(relative_to(folder, item.link));
  if (!item.running.empty()) entry["running"] = item.running;
  if (!item.recipe.empty()) entry["recipe"] = item.recipe;
  if (item.step) entry["step"] = *item.step;
  if (item.step_before) entry["step_before"] = *item.step_before;
  if (item.is_borrowed) entry["borrowed"] = true;
  if (item.score) entry["score"] = *item.score;
  return entry;
}

OrderedJson list_to_json(const std::vector<Tracked>& list, const Location& folder) {
  OrderedJson entries = OrderedJson::array();
  for (const Tracked& item : list) entries.push_back(to_json(item, folder));
  return entries;
}

std::pair<bool, Position> age_of(const Tracked& item) { return {item.is_live(), item.position}; }

}  // namespace

std::string_view name_of(Tracked::Status status) {
  return kStatusNames.at(static_cast<size_t>(status));
}

void sort_by_age(std::vector<Tracked>& list) { std::ranges::stable_sort(list, {}, age_of); }

void enter(std::vector<Tracked>& list, const Tracked& item) {
  std::erase_if(list, [&](const Tracked& other) { return other.is_at(item.path); });
  list.insert(std::ranges::upper_bound(list, age_of(item), {}, age_of), item);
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
  const Location named = unescape_path(stored, "folder");
  if (!named.is_absolute() && !is_url(named)) reject("its folder is not an absolute path");
  const Location folder = absolute_normal(named);
  const auto parse_list = [&](std::string_view name) {
    if (!at_path(stored, name).is_array()) reject("a list is missing");
    std::vector<Tracked> list;
    for (const Json& fields : at_path(stored, name)) list.push_back(parse_tracked(fields, folder));
    sort_by_age(list);
    return list;
  };
  return {text_at(stored, "command").value_or(""), folder, parse_list("checkpoints"),
          parse_list("averages")};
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
