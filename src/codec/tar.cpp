#include "codec/tar.h"

#include <algorithm>
#include <charconv>

#include "base/fail.h"
#include "base/limits.h"
#include "base/text.h"

namespace ckavg::tar {
namespace {

struct Field {
  size_t offset;
  size_t size;
};

constexpr Field kName = {0, 100};
constexpr Field kSize = {124, 12};
constexpr Field kSum = {148, 8};
constexpr Field kPrefix = {345, 155};
constexpr size_t kType = 156;

std::string text_in(std::string_view header, Field field) {
  const std::string_view text = header.substr(field.offset, field.size);
  return std::string(text.substr(0, text.find('\0')));
}

uint64_t number_in(std::string_view header, Field field) {
  uint64_t number = 0;
  if (header[field.offset] == '\x80') {
    for (const char byte : header.substr(field.offset + 1, field.size - 1)) {
      number = checked_multiply(number, 256) + static_cast<unsigned char>(byte);
    }
    return number;
  }
  const std::string digits = trimmed(text_in(header, field));
  const char* end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, number, 8).ptr != end) {
    fail(ErrorKind::corrupt, "the tar archive is damaged: {} is not an octal number",
         quote(digits));
  }
  return number;
}

uint64_t sum_of(std::string header) {
  header.replace(kSum.offset, kSum.size, kSum.size, ' ');
  uint64_t sum = 0;
  for (const char byte : header) sum += static_cast<unsigned char>(byte);
  return sum;
}

// Values from extended headers, which override the fields of the next member's own header.
struct Overrides {
  std::optional<std::string> name;
  std::optional<uint64_t> size;

  // Parses pax records, such as "21 path=./model.ckpt\n". Each record starts with its own length.
  void read_records(std::string_view records) {
    while (!records.empty()) {
      const size_t space = records.find(' ');
      const auto length = static_cast<size_t>(parse_integer(records.substr(0, space)).value_or(0));
      if (space >= records.size() || length < space + 2 || length > records.size()) {
        fail(ErrorKind::corrupt, "the tar archive is damaged: an extended header is malformed");
      }
      const std::string_view record = records.substr(space + 1, length - space - 2);
      if (record.starts_with("path=")) name = record.substr(5);
      if (record.starts_with("size=")) size = parse_integer(record.substr(5));
      records.remove_prefix(length);
    }
  }
};

std::string name_in(std::string_view header) {
  // GNU's variant spells its magic with a space, and has other fields in the place of the prefix.
  const std::string prefix = header[262] == '\0' ? text_in(header, kPrefix) : "";
  return prefix.empty() ? text_in(header, kName) : prefix + '/' + text_in(header, kName);
}

}  // namespace

bool is_tar(std::string_view head) {
  return head.size() >= kBlock && head.substr(257, 5) == "ustar";
}

std::optional<Member> read_member(const Source& archive, uint64_t start) {
  Overrides overrides;
  Allowance headers(limits::kTensors);
  for (uint64_t at = start;; headers.spend(1)) {
    const std::string header = archive.read(at, kBlock);
    if (header.find_first_not_of('\0') == std::string::npos) return std::nullopt;
    if (number_in(header, kSum) != sum_of(header)) {
      fail(ErrorKind::corrupt, "it is damaged: the tar header at byte {} fails its checksum", at);
    }
    Member member{.name = overrides.name.value_or(name_in(header)),
                  .start = start,
                  .offset = at + kBlock,
                  .size = overrides.size.value_or(number_in(header, kSize))};
    archive.check_range(member.offset, member.size);
    at = member.end();

    const char type = header[kType];
    if (type == '0' || type == '\0') {
      if (member.name.starts_with("./")) member.name.erase(0, 2);
      return member;
    }
    if (type != 'x' && type != 'L') {  // A folder, a link or the like.
      start = at;
      overrides = {};
      continue;
    }
    limits::kArrayHeader.check(member.size);
    const std::string data = archive.read(member.offset, member.size);
    if (type == 'x') overrides.read_records(data);
    if (type == 'L') overrides.name = text_in(data, {0, data.size()});
  }
}

std::string header_for(const Source& archive, const Member& member, uint64_t size) {
  std::string header = archive.read(member.offset - kBlock, kBlock);
  std::string field = fmt::format("{:011o}", size) + '\0';
  if (field.size() > kSize.size) {  // A size of 8 GiB or more needs the binary form.
    field.assign(kSize.size, '\0');
    field.front() = '\x80';
    for (size_t i = 0; i < sizeof size; ++i) {
      field[kSize.size - 1 - i] = static_cast<char>(size >> (8 * i));
    }
  }
  header.replace(kSize.offset, kSize.size, field);
  return header.replace(kSum.offset, kSum.size, fmt::format("{:06o}", sum_of(header)) + '\0' + ' ');
}

}  // namespace ckavg::tar
