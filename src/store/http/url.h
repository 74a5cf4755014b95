// The text of URLs and of HTTP's headers.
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

/// What follows "scheme://" in a location, with no dots, and no doubled or trailing slash.
std::string path_of(const Location& url);

/// The same with the scheme in front again, in lower case.
Location normal_url(const Location& url);

/// Writes every byte as %XX but letters, digits, "-._~" and those in `kept`.
std::string percent_encode(std::string_view text, std::string_view kept = "");
std::string percent_decode(std::string_view text);

/// "a=1&b=x%20y", as a URL's query or a form has it.
std::string encode_query(const std::map<std::string, std::string>& fields);

/// "https://host:8080", in lower case, and without any user or password.
std::string origin_of(std::string_view url);

/// The seconds since 1970 of "Sat, 26 Dec 2026 07:00:00 GMT" or of "2026-12-26T07:00:00.000Z".
std::optional<int64_t> parse_time(const std::string& text);

/// The same as a Version has it, or 0. Fractions of a second are dropped, since S3 states them in a
/// listing and not in a header.
int64_t nanoseconds_of(const std::string& time);

/// How long before the response's own date `time` is. Both times are the server's, so the machines'
/// clocks need not agree. Empty if either is missing.
std::optional<std::chrono::seconds> age_of(const std::string& time, const Response& response);

}  // namespace ckavg::http
