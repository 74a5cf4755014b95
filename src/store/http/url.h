// Parsing and formatting of URLs and of HTTP header values.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "store/http/transport.h"
#include "store/store.h"

namespace ckavg::http {

/// Returns what follows "scheme://", with no "." or "..", and no doubled or trailing slash.
std::string path_of(const Location& url);

/// Returns the scheme in lower case, "://" and `path_of(url)`.
Location normal_url(const Location& url);

/// Encodes every byte as %XX, except letters, digits, "-._~" and the characters in `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");
std::string percent_decode(std::string_view text);

/// Encodes a URL's query or a form's body, such as "a=1&b=x%20y".
std::string encode_query(const std::map<std::string, std::string>& fields);

/// Returns a URL's origin, such as "https://host:8080", in lower case and without user or password.
std::string origin_of(std::string_view url);

/// Parses "Sat, 26 Dec 2026 07:00:00 GMT" or "2026-12-26T07:00:00.000Z" into seconds since 1970.
std::optional<int64_t> parse_time(const std::string& text);

/// Like `parse_time`, but returns nanoseconds for `Version::modified`, or 0 on failure. Fractions
/// of a second are dropped, since S3 reports them in a listing but not in a header.
int64_t nanoseconds_of(const std::string& time);

/// Returns the time from `time` to the response's Date header, or nullopt if either is missing.
/// Both times are the server's, so the local clock need not agree with the server's.
std::optional<std::chrono::seconds> age_of(const std::string& time, const Response& response);

}  // namespace ckavg::http
