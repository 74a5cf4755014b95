// All that ckavg takes from libcurl, aws-c-auth and pugixml. They are in a module of their own,
// which is loaded at the first URL, so that a local run neither needs them nor waits for them.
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

  /// If it is not empty, this takes the body of a successful response.
  std::span<char> into;
  uint64_t longest_body = uint64_t{64} << 20U;  ///< For any other body.

  std::optional<AwsKeys> signed_by;
  std::string region;
  std::string service = "s3";  ///< The AWS service that the signature is for.

  std::string certificates;  ///< The file of those to trust. Empty for libcurl's own.
  bool bypasses_proxy = false;
  long patience_seconds = 30;
  std::function<bool()> should_stop;
};

struct Response {
  /// Why the exchange did not get to its end. The status and headers may have arrived before that.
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
  std::string reason;  ///< Of the fault. It holds no part of the URL.
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  ///< By their names in lower case.
  std::string body;
  uint64_t received = 0;  ///< How much of the request's `into` was filled.
  std::string redirect;   ///< The absolute URL that a redirection leads to.

  [[nodiscard]] bool is_ok() const { return fault == Fault::none && status / 100 == 2; }

  /// Empty if there is none.
  [[nodiscard]] std::string header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct XmlElement {
  std::string name;
  std::string text;
  std::vector<XmlElement> children;

  /// That of the first child with the name. Empty if there is none.
  [[nodiscard]] std::string text_of(std::string_view child_name) const {
    for (const XmlElement& child : children) {
      if (child.name == child_name) return child.text;
    }
    return {};
  }
};

/// Any thread may call any of these.
struct Transport {
  /// One request and its response. It follows no redirection, and tries nothing again.
  Response (*exchange)(const Request&);

  /// The root, and three levels below it. It has no name if the text is not XML.
  XmlElement (*parse_xml)(std::string_view);

  /// The keys of the container's or the instance's role. None in a build without aws-c-auth.
  std::optional<AwsKeys> (*find_machine_keys)();
};

/// The module's one symbol is a Transport. The number in its name changes whenever this file does,
/// so that a module from another release is refused.
constexpr const char* kTransportSymbol = "ckavg_transport_2";

/// Loads the module if need be. It throws if that fails.
const Transport& transport();

}  // namespace ckavg::http
