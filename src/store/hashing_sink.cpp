#include "store/hashing_sink.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/context.h"
#include "base/fail.h"
#include "os/scratch.h"

namespace ckavg {
namespace {

void expect_success(int status) {
  if (status != 1) fail(ErrorKind::io, "OpenSSL cannot compute a SHA-256");
}

class HashingSink final : public Sink {
 public:
  HashingSink(std::unique_ptr<Sink> sink, uint64_t size, std::function<void(std::string)> take)
      : sink_(std::move(sink)), size_(size), take_(std::move(take)) {
    scratch_.reserve(size + 1);
    // Padding is never written. Writing a byte past the end makes all unwritten ranges read as
    // zeros.
    scratch_.write(size, "-");
  }

  void write(uint64_t offset, std::string_view bytes) override {
    sink_->write(offset, bytes);
    scratch_.write(offset, bytes);
  }

  void finish() override {
    const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(),
                                                                  EVP_MD_CTX_free);
    if (!hash) throw std::bad_alloc();
    expect_success(EVP_DigestInit_ex(hash.get(), EVP_sha256(), nullptr));
    std::vector<char> buffer(size_t{256} << 10U);
    for (uint64_t offset = 0; offset < size_; offset += buffer.size()) {
      check_stop();
      const std::span<char> bytes(buffer.data(), std::min(buffer.size(), size_ - offset));
      scratch_.read(offset, bytes);
      expect_success(EVP_DigestUpdate(hash.get(), bytes.data(), bytes.size()));
    }
    std::array<unsigned char, 32> digest{};
    expect_success(EVP_DigestFinal_ex(hash.get(), digest.data(), nullptr));
    take_(fmt::format("{:02x}", fmt::join(digest, "")));
    sink_->finish();
  }

 private:
  std::unique_ptr<Sink> sink_;
  uint64_t size_;
  std::function<void(std::string)> take_;
  Scratch scratch_;
};

}  // namespace

std::unique_ptr<Sink> with_sha256(std::unique_ptr<Sink> sink, uint64_t size,
                                  std::function<void(std::string)> take) {
  return std::make_unique<HashingSink>(std::move(sink), size, std::move(take));
}

}  // namespace ckavg
