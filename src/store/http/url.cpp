#include "store/http/url.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <ctime>
#include <iomanip>
#include <sstream>

#include "base/pattern.h"
#include "base/text.h"

namespace ckavg::http {
namespace {

// Returns the UTC offset, such as "+02:00" or "-0530", at the end of `time`, or 0 if there is none.
int64_t seconds_east_of_utc(std::string_view time) {
  static const Pattern offset(R"(.*:\d\d(?:\.\d+)? ?([+-])(\d\d):?(\d\d))");
  const auto groups = time.ends_with('Z') ? std::nullopt : offset.match(time.substr(0, 100));
  if (!groups) return 0;
  const int64_t minutes =
      (60 * parse_integer(groups->at(1)).value_or(0)) + parse_integer(groups->at(2)).value_or(0);
  return (groups->front() == "-" ? -60 : 60) * minutes;
}

}  // namespace

std::string path_of(const Location& url) {
  const std::string& text = url.native();
  std::string path = Location('/' + text.substr(text.find(':') + 1)).lexically_normal();
  path.erase(0, path.find_first_not_of('/'));
  if (path.ends_with('/')) path.pop_back();
  return path;
}

Location normal_url(const Location& url) {
  return lowercase(url.native().substr(0, url.native().find(':'))) + "://" + path_of(url);
}

std::string percent_encode(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char c : text) {
    const bool is_plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') ||
                          (c >= '0' && c <= '9') || contains("-._~", {&c, 1});
    if (is_plain || contains(kept, {&c, 1})) {
      encoded += c;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    i += is_escape ? 2 : 0;
  }
  return decoded;
}

std::string encode_query(const std::map<std::string, std::string>& fields) {
  std::string query;
  for (const auto& [name, value] : fields) {
    query += fmt::format("{}{}={}", query.empty() ? "" : "&", name, percent_encode(value));
  }
  return query;
}

std::string origin_of(std::string_view url) {
  const size_t slashes = url.find("://");
  if (slashes == std::string_view::npos) return {};
  std::string_view host = url.substr(slashes + 3);
  host = host.substr(0, host.find_first_of("/?#"));
  return lowercase(url.substr(0, slashes + 3)) + lowercase(host.substr(host.rfind('@') + 1));
}

std::optional<int64_t> parse_time(const std::string& text) {
  for (const char* format : {"%a, %d %b %Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S"}) {
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    std::tm fields{};
    if (!text.empty() && in >> std::get_time(&fields, format)) {
      return ::timegm(&fields) - seconds_east_of_utc(text);
    }
  }
  return std::nullopt;
}

int64_t nanoseconds_of(const std::string& time) {
  constexpr int64_t kBillion = 1'000'000'000;
  return std::clamp<int64_t>(parse_time(time).value_or(0), 0, INT64_MAX / kBillion) * kBillion;
}

std::optional<std::chrono::seconds> age_of(const std::string& time, const Response& response) {
  const std::optional<int64_t> then = parse_time(time);
  const std::optional<int64_t> now = parse_time(response.header("date"));
  if (!then || !now) return std::nullopt;
  return std::chrono::seconds(*now - *then);
}

}  // namespace ckavg::http
