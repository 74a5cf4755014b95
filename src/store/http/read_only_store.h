#pragma once

#include "base/fail.h"
#include "base/text.h"
#include "store/http/url.h"
#include "store/store.h"

namespace ckavg::http {

/// A store of URLs that refuses every write.
class ReadOnlyStore : public Store {
 public:
  [[nodiscard]] bool is_remote() const override { return true; }
  Location absolute(const Location& location) override { return normal_url(location); }
  Location resolve(const Location& location) override { return normal_url(location); }

  void check_writable(const Location& destination, Form /*form*/) override { refuse(destination); }
  void recover(const Location& destination) override { refuse(destination); }
  std::unique_ptr<Draft> begin(const Location& destination, Form /*form*/,
                               bool /*durable*/) override {
    refuse(destination);
  }
  bool remove(const Location& location, const Snapshot& /*seen*/) override { refuse(location); }
  bool move(const Location& from, const Location& /*to*/) override { refuse(from); }
  Lock lock(const Location& file, bool /*durable*/,
            const std::function<void()>& /*waiting*/) override {
    refuse(file.parent_path());
  }

 private:
  [[noreturn]] static void refuse(const Location& location) {
    fail(ErrorKind::usage,
         "ckavg only reads from {}. Write to a local path, s3:// or gs://, and upload from there",
         quote(without_secrets(location).native()));
  }
};

}  // namespace ckavg::http
