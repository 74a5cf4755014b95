#include "formats/composite/without_placeholders.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"

namespace ckavg {
namespace {

class WithoutPlaceholders final : public Checkpoint {
 public:
  WithoutPlaceholders(const Checkpoint& whole, std::function<CheckpointPtr()> open,
                      std::string_view prefix)
      : Checkpoint(whole.path, whole.format),
        open_(std::move(open)),
        whole_size_(whole.entries.size()) {
    files = whole.files;
    diagnostics = whole.diagnostics;
    for (size_t i = 0; i < whole.entries.size(); ++i) {
      const Entry& entry = whole.entries[i];
      if (entry.bytes() == 0 && entry.name.starts_with(prefix)) continue;
      entries.push_back(entry);
      indexes_.push_back(i);
    }
  }

  [[nodiscard]] Layout lay_out(const Changes& changes) const override {
    const CheckpointPtr reopened = open_();
    const auto name_at = [&](size_t index) -> const std::string& {
      return reopened->entries[index].name;
    };
    if (reopened->entries.size() != whole_size_ ||
        !std::ranges::equal(indexes_, entries, {}, name_at, &Entry::name)) {
      fail(ErrorKind::io, "{} changed while it was being read. Is a trainer rewriting it?",
           quote(path.native()));
    }
    std::vector<ValuePtr> values(whole_size_);
    for (size_t i = 0; i < entries.size(); ++i) values[indexes_[i]] = changes.values[i];
    Changes widened = changes;
    widened.values = values;
    return reopened->lay_out(widened);
  }

 private:
  std::function<CheckpointPtr()> open_;
  size_t whole_size_;
  std::vector<size_t> indexes_;  // For each entry, its index in the whole checkpoint.
};

}  // namespace

CheckpointPtr without_placeholders(std::function<CheckpointPtr()> open, std::string_view prefix) {
  const CheckpointPtr whole = open();
  return std::make_shared<WithoutPlaceholders>(*whole, std::move(open), prefix);
}

}  // namespace ckavg
