#include "logs/stream.h"

#include <algorithm>
#include <filesystem>

#include "base/context.h"
#include "base/fail.h"
#include "store/record.h"

namespace ckavg::logs {
namespace {

// A spreadsheet saves "Unicode text" as UTF-16, and so does a redirection in Windows PowerShell.
SourcePtr as_utf8(const SourcePtr& source) {
  const std::string mark = source->read(0, std::min<uint64_t>(source->size(), 2));
  if (mark != "\xff\xfe" && mark != "\xfe\xff") return source;
  const std::string bytes = whole_record(source)->read();
  const size_t high = mark == "\xff\xfe" ? 1 : 0;
  std::u16string units;
  for (size_t i = 2; i + 1 < bytes.size(); i += 2) {
    units += static_cast<char16_t>((static_cast<unsigned char>(bytes[i + high]) * 256) +
                                   static_cast<unsigned char>(bytes[i + 1 - high]));
  }
  try {
    return source_from_bytes(source->label(), std::filesystem::path(units).string());
  } catch (const std::filesystem::filesystem_error&) {
    fail(ErrorKind::corrupt, "it starts as UTF-16 does, but is not valid UTF-16");
  }
}

}  // namespace

std::string_view ByteStream::peek(uint64_t count) {
  constexpr uint64_t kBlock = uint64_t{4} << 20U;
  count = std::min(count, remaining());
  if (position_ + count > buffer_start_ + buffer_.size()) {
    check_stop();
    buffer_.resize(std::min(std::max(count, kBlock), remaining()));
    buffer_start_ = position_;
    source_->read(position_, buffer_);
  }
  return std::string_view(buffer_).substr(position_ - buffer_start_);
}

LineStream::LineStream(const SourcePtr& source) : bytes_(as_utf8(source)) {
  if (bytes_.peek(3).starts_with("\xef\xbb\xbf")) bytes_.skip(3);
}

std::optional<std::string_view> LineStream::next() {
  if (bytes_.remaining() == 0) return std::nullopt;
  ++line_number_;
  for (bool is_too_long = false;; is_too_long = true) {
    const std::string_view text = bytes_.peek(kLongestRecord + 2);
    const std::string_view window = text.substr(0, kLongestRecord);
    const auto end = static_cast<size_t>(
        std::ranges::find_if(window, [](char c) { return c == '\n' || c == '\r'; }) -
        window.begin());
    const bool is_whole = end < window.size() || end == bytes_.remaining();
    const size_t ending = text.substr(end).starts_with("\r\n") ? 2 : 1;
    bytes_.skip(std::min<uint64_t>(end + (is_whole ? ending : 0), bytes_.remaining()));
    if (is_whole) return is_too_long ? std::string_view() : window.substr(0, end);
  }
}

}  // namespace ckavg::logs
