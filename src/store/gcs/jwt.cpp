#include "store/gcs/jwt.h"

#include <openssl/evp.h>
#include <openssl/pem.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace ckavg::gcs {
namespace {

using Bytes = std::vector<unsigned char>;

Bytes bytes_of(const std::string& text) { return {text.begin(), text.end()}; }

// Encodes `bytes` as URL-safe Base64, with no padding.
std::string in_base64url(const Bytes& bytes) {
  Bytes digits((2 * bytes.size()) + 5);
  const int count = EVP_EncodeBlock(digits.data(), bytes.data(), static_cast<int>(bytes.size()));
  std::string text(digits.begin(), digits.begin() + count);
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  std::erase(text, '=');
  return text;
}

// OpenSSL would otherwise ask at the terminal for the password of an encrypted key.
int no_password(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* /*data*/) { return -1; }

}  // namespace

std::optional<std::string> signed_jwt(const std::string& header, const std::string& claims,
                                      const std::string& private_key) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> pem(
      BIO_new_mem_buf(private_key.data(), static_cast<int>(private_key.size())), BIO_free);
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(pem.get(), nullptr, no_password, nullptr), EVP_PKEY_free);
  if (!key || EVP_PKEY_get_base_id(key.get()) != EVP_PKEY_RSA) return std::nullopt;

  const std::string text = in_base64url(bytes_of(header)) + '.' + in_base64url(bytes_of(claims));
  const Bytes message = bytes_of(text);
  Bytes signature(static_cast<size_t>(EVP_PKEY_get_size(key.get())));
  size_t size = signature.size();
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> signer(EVP_MD_CTX_new(),
                                                                       EVP_MD_CTX_free);
  if (EVP_DigestSignInit(signer.get(), nullptr, EVP_sha256(), nullptr, key.get()) != 1 ||
      EVP_DigestSign(signer.get(), signature.data(), &size, message.data(), message.size()) != 1) {
    return std::nullopt;
  }
  signature.resize(size);
  return text + '.' + in_base64url(signature);
}

}  // namespace ckavg::gcs
