// The interface to libcurl, aws-c-auth and pugixml. Those libraries are linked into a separate
// module, which is loaded when the first URL is used, so that a local run neither needs them nor
// waits for them to load.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ckavg::http {

struct AwsKeys {
  std::string id;
  std::string secret;
  std::string session_token;
  int64_t expires = INT64_MAX;  ///< In seconds since 1970.

  bool operator==(const AwsKeys&) const = default;
};

struct Request {
  std::string method = "GET";
  std::string url;
  std::vector<std::string> headers;  ///< Each as "name: value".
  std::string_view body;

  /// If not empty, receives the body of a successful response, in place of `Response::body`.
  std::span<char> into;
  uint64_t longest_body = uint64_t{64} << 20U;  ///< The limit on the size of `Response::body`.

  std::optional<AwsKeys> signed_by;
  std::string region;
  std::string service = "s3";  ///< The AWS service that the signature is for.

  std::string certificates;  ///< The path of the CA bundle. Empty for libcurl's default.
  bool bypasses_proxy = false;
  /// The timeout for connecting, and for a transfer in which no bytes move.
  long patience_seconds = 30;
  std::function<bool()> should_stop;
};

struct Response {
  /// Why the exchange did not complete. The status and headers may have arrived before the fault.
  enum class Fault : uint8_t {
    none,
    transient,    ///< A reset, a stall or a short body.
    unreachable,  ///< No such host, or nothing listens there.
    untrusted,
    too_long,
    stopped,
    other,
  };

  Fault fault = Fault::none;
  std::string reason;  ///< Describes the fault. Contains no part of the URL.
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< Keyed by name in lower case.
  std::string body;
  uint64_t received = 0;  ///< How much of the request's `into` was filled.
  std::string redirect;   ///< The absolute URL that a redirection leads to.

  [[nodiscard]] bool is_ok() const { return fault == Fault::none && status / 100 == 2; }

  /// Returns the header's value, or "" if it is absent. `name` must be in lower case.
  [[nodiscard]] std::string header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct XmlElement {
  std::string name;
  std::string text;
  std::vector<XmlElement> children;

  /// Returns the text of the first child with this name, or "" if there is none.
  [[nodiscard]] std::string text_of(std::string_view child_name) const {
    for (const XmlElement& child : children) {
      if (child.name == child_name) return child.text;
    }
    return {};
  }
};

/// The module's table of functions. Any thread may call any of them.
struct Transport {
  /// Sends one request and returns its response. Follows no redirect, and does not retry.
  Response (*exchange)(const Request&);

  /// Returns the root element, with three levels below it. The root's name is empty if the text is
  /// not XML.
  XmlElement (*parse_xml)(std::string_view);

  /// Returns the keys of the container's or the instance's role. A build without aws-c-auth returns
  /// nullopt.
  std::optional<AwsKeys> (*find_machine_keys)();
};

/// The name of the module's only symbol, which is a Transport. Increase the number whenever a
/// declaration in this file changes, so that a module from another release is refused.
constexpr const char* kTransportSymbol = "ckavg_transport_2";

/// Returns the module's functions, and loads the module on first use. Throws if loading fails.
const Transport& transport();

}  // namespace ckavg::http
