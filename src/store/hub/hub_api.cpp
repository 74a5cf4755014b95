#include "store/hub/hub_api.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "store/files.h"
#include "store/http/remote_file.h"
#include "store/http/url.h"
#include "store/hub/hub_cache.h"

namespace ckavg::hub {
namespace {

using http::percent_encode;
using http::Purpose;
using http::Response;
using nlohmann::json;

std::string endpoint() {
  std::string url = environment({"HF_ENDPOINT"});
  while (url.ends_with('/')) url.pop_back();
  return url.empty() ? "https://huggingface.co" : url;
}

// Returns the Authorization header, or "" if there is no token.
std::string credentials() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return {};
  std::string token = trimmed(environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  const std::string named = environment({"HF_TOKEN_PATH"});
  const Location file = named.empty() ? home_folder() / "token" : Location(named);
  if (token.empty() && is_file(file)) token = trimmed(read_small_file(file));
  if (std::ranges::any_of(token, [](char c) { return c <= ' ' || c > '~'; })) {
    fail(ErrorKind::usage,
         "the Hub's token, from HF_TOKEN or {}, is not one word of plain ASCII. Was it saved as "
         "UTF-16?",
         quote(file.native()));
  }
  return token.empty() ? "" : "Authorization: Bearer " + token;
}

// The Hub answers a private repository as it does a missing one, so as not to show that it exists.
[[noreturn]] void refuse(Purpose purpose, const Response& response) {
  const std::string code = response.header("x-error-code");
  const std::string advice = credentials().empty() ? "set HF_TOKEN, or run 'hf auth login'"
                                                   : "check that your token may read it";
  if (code == "RevisionNotFound")
    purpose.fail(Cause::missing, "the repository has no such revision");
  if (code == "GatedRepo") {
    purpose.fail(Cause::denied,
                 "the repository is gated. Accept its terms on the Hub, and " + advice);
  }
  if (code == "RepoNotFound" || response.status == 404) {
    purpose.fail(Cause::missing, "the Hub does not have it. If it is private, " + advice);
  }
  if (response.status == 401 || response.status == 403) {
    purpose.fail(Cause::denied, "the Hub denies access. If it is private or gated, " + advice);
  }
  purpose.fail(response);
}

// Returns the URL in the header `Link: <URL>; rel="next"`, or "" if there is none.
std::string next_page(const Response& response) {
  const std::string links = response.header("link");
  const size_t end = links.rfind('>', links.find("rel=\"next\""));
  const size_t start = links.rfind('<', end);
  if (!contains(links, "rel=\"next\"") || end == std::string::npos || start >= end) return {};
  return links.substr(start + 1, end - start - 1);
}

// Requests the repository's API path `question`, and calls `read` with each page of the response.
template <typename Read>
void ask(const Address& address, const std::string& question, const Read& read) {
  const std::string root = address.root();
  const Purpose purpose{"open", root};
  std::string url = fmt::format("{}/api/{}/{}/{}", endpoint(), address.kind,
                                percent_encode(address.repository, "/"), question);
  for (std::set<std::string> asked; !url.empty();) {
    const bool is_own = http::origin_of(url) == http::origin_of(endpoint());
    const Response response = http::with_retries(purpose, [&] {
      http::Request request{.url = url};
      return http::attempt_following(request, is_own ? credentials() : "");
    });
    if (!response.is_ok()) refuse(purpose, response);
    try {
      if (!asked.insert(url).second || asked.size() > http::kMostPages)
        purpose.fail(Cause::other, "the pages of its listing repeat or never end");
      read(json::parse(response.body), purpose);
    } catch (const json::exception&) {
      purpose.fail(Cause::other, "the answer is not the Hub's. Is HF_ENDPOINT right?");
    }
    url = next_page(response);
  }
}

// Returns `value`, and throws unless it is hexadecimal, since commits and hashes become parts of
// paths and URLs.
std::string hash_in(const json& value, Purpose purpose) {
  const std::string hash = value;
  if (!is_hexadecimal(hash))
    purpose.fail(Cause::other, "the Hub gives a hash that is not hexadecimal");
  return hash;
}

class HubFile final : public http::Link {
 public:
  HubFile(std::string url, Version listed)
      : Link(std::move(url), credentials(), listed.size > http::kHeadSize),
        listed_(std::move(listed)) {}

  [[noreturn]] void refuse(Purpose purpose, const Response& response) override {
    hub::refuse(purpose, response);
  }
  [[nodiscard]] Version version_in(const Response& /*first*/, uint64_t /*size*/) const override {
    return listed_;
  }
  [[nodiscard]] bool is_immutable() const override { return true; }

 private:
  Version listed_;
};

}  // namespace

std::optional<Address> Address::of(const Location& location) {
  std::vector<std::string> words = split(http::path_of(location), '/');
  if (words.front() == "buckets") {
    fail(
        ErrorKind::unsupported,
        "ckavg reads the Hub's repositories, but not hf://buckets. Copy the files with 'hf buckets "
        "sync', or use s3:// with AWS_ENDPOINT_URL set to the Hub's S3 gateway");
  }
  Address address;
  if (is_one_of(words.front(), {"models", "datasets", "spaces"})) {
    address.kind = words.front();
    words.erase(words.begin());
  }
  if (words.size() < 2) return std::nullopt;
  const size_t at = words[1].find('@');
  address.repository = words[0] + '/' + words[1].substr(0, at);
  if (at != std::string::npos) address.revision = http::percent_decode(words[1].substr(at + 1));
  // Only refs/pr/... and refs/convert/... are written with slashes. Any other revision uses %2F.
  const bool is_special =
      address.revision == "refs" && words.size() > 3 && is_one_of(words[2], {"pr", "convert"});
  if (is_special) address.revision += '/' + words[2] + '/' + words[3];
  address.path = join({words.begin() + (is_special ? 4 : 2), words.end()}, "/");
  return address;
}

Location Address::root() const {
  return fmt::format("hf://{}{}{}", kind == "models" ? "" : kind + '/', repository,
                     revision.empty() ? "" : '@' + percent_encode(revision, "=+,"));
}

std::string find_commit(const Address& address) {
  std::string commit;
  ask(address, "revision/" + percent_encode(address.revision.empty() ? "main" : address.revision),
      [&](const json& page, Purpose purpose) { commit = hash_in(page.at("sha"), purpose); });
  return commit;
}

Tree list_tree(const Address& address, const std::string& commit) {
  Tree tree;
  ask(address, "tree/" + commit + "?recursive=true", [&](const json& page, Purpose purpose) {
    for (const json& item : page) {
      if (item.at("type") != "file") continue;
      const bool is_large = item.contains("lfs") && item["lfs"].is_object();
      const json& oid = (is_large ? item["lfs"] : item).at("oid");
      // A gated repository shows asterisks in place of hashes to users without access. The download
      // then fails with the reason.
      const bool is_hidden = oid.get<std::string>().starts_with('*');
      const std::string hash = is_hidden ? "" : hash_in(oid, purpose);
      tree[item.at("path")] = {
          .size = item.at("size"), .tag = is_hidden ? commit : hash, .hash = hash};
    }
    limits::kListing.check(tree.size());
  });
  return tree;
}

std::map<std::string, std::string> list_branches(const Address& address) {
  std::map<std::string, std::string> branches;
  ask(address, "refs", [&](const json& page, Purpose purpose) {
    for (const json& item : page.at("branches")) {
      branches[item.at("name")] = hash_in(item.at("targetCommit"), purpose);
    }
  });
  return branches;
}

SourcePtr open_file(const Address& address, const std::string& commit, const Version& listed,
                    const std::string& label) {
  const std::string url = fmt::format(
      "{}/{}{}/resolve/{}/{}", endpoint(), address.kind == "models" ? "" : address.kind + '/',
      percent_encode(address.repository, "/"), commit, percent_encode(address.path, "/"));
  SourcePtr file = http::open_remote(label, std::make_unique<HubFile>(url, listed));
  if (file->size() != listed.size) {
    Purpose{"open", label}.fail(Cause::other,
                                fmt::format("the Hub lists it with {}, but serves {}",
                                            count_of(listed.size, "byte"), file->size()));
  }
  return file;
}

}  // namespace ckavg::hub
