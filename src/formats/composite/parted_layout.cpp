// Lays out the output of a PartedFolder: each part receives the new values of the tensors that it
// stores.

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "formats/composite/parted_folder.h"
#include "model/weight_keys.h"

namespace ckavg {

namespace fs = std::filesystem;

namespace {

// A copy of a Changes that owns its values, for a part that is laid out later.
struct LastingChanges {
  explicit LastingChanges(const Changes& original)
      : values(original.values.begin(), original.values.end()), changes(original) {
    changes.values = values;
  }

  std::vector<ValuePtr> values;
  Changes changes;
};

// Lays out one part with its own `values`, given the `changes` of the whole folder.
Layout lay_out_part(const FolderPart& part, std::span<const ValuePtr> values,
                    const Changes& changes) {
  return part.checkpoint->lay_out(
      {.values = values,
       .drop_optimizer = changes.drop_optimizer,
       .cast = part.use == FolderPart::Use::model ? changes.cast : std::nullopt,
       .is_cast_implied = changes.is_cast_implied,
       .provenance = changes.provenance,
       .accumulates = changes.accumulates && part.use != FolderPart::Use::resuming,
       .optimizer_keys = keys_within(changes.optimizer_keys, part.key)});
}

}  // namespace

bool PartedFolder::allows_new_shapes() const {
  return !is_sharded_ && std::ranges::all_of(parts_, [](const FolderPart& part) {
    return part.use != FolderPart::Use::model || part.checkpoint->allows_new_shapes();
  });
}

// Whether a part of the model stores some averaged tensor in fewer bits than the tensor's value
// has, as DeepSpeed's module does with the float32 master weights.
bool PartedFolder::has_narrow_copy_of_mean(const Changes& changes) const {
  for (size_t number = 0; number < parts_.size(); ++number) {
    if (parts_[number].use != FolderPart::Use::model) continue;
    for (const ValueSource& source : value_sources_[number]) {
      for (const auto& [tensor, share] : source.shares) {
        const ValuePtr& mean = changes.values[tensor];
        if (mean &&
            size_of(dense(share.stored).dtype()) < std::min<uint64_t>(size_of(mean->dtype), 4))
          return true;
      }
    }
  }
  return false;
}

void PartedFolder::check_changes(const Changes& changes) const {
  if (is_sharded_ && changes.cast) {
    fail(ErrorKind::unsupported,
         "{} does not apply to {}, whose ranks load only the dtypes that they saved. Add "
         "--format safetensors for whole tensors",
         changes.cast_option(), quote(path.native()));
  }
  if (changes.accumulates && changes.drop_optimizer && has_narrow_copy_of_mean(changes)) {
    fail(ErrorKind::unsupported,
         "--running does not go with --drop-optimizer for {}, because only the optimizer's files "
         "hold the weights in float32. Add --format safetensors for the weights alone",
         quote(path.native()));
  }
  if (changes.drop_optimizer && needs_optimizer) {
    fail(ErrorKind::unsupported,
         "--drop-optimizer does not apply to {}, whose weights are in the optimizer's files. Add "
         "--format safetensors for the weights alone",
         quote(path.native()));
  }
}

// Builds the value of a stored tensor that holds shares of the model's tensors. Padding, and the
// shares of tensors that are not averaged, keep their bytes.
ValuePtr PartedFolder::join_shares(Stored stored, const ValueSource& source, const Changes& changes,
                                   Casts& casts) const {
  const Tensor& old = dense(stored);
  const std::string& name = entry(stored).name;
  std::vector<Join::Block> means;
  for (const auto& [tensor, share] : source.shares) {
    const ValuePtr& mean = changes.values[tensor];
    if (!mean) continue;
    ValuePtr& cast = casts[{mean.get(), old.dtype()}];
    if (!cast) cast = Value::cast_to(old.dtype(), mean);
    means.push_back({share.place, cast, share.box});
  }
  if (means.empty()) return nullptr;
  const ValuePtr& first = means.front().value;
  if (first->shape == old.shape() && means.front().box == Box::whole(old.shape())) return first;
  if (old.shape().size() != 1) return Value::joined(name, old.dtype(), old.shape(), {means});

  Join join;
  const ValuePtr kept = Value::copy_of(name, old);
  uint64_t end = 0;
  const auto keep_up_to = [&](uint64_t start) {
    const Box gap = {{end}, {start - end}};
    if (start > end) join.blocks.push_back({gap, kept, gap});
  };
  for (const Join::Block& block : means) {
    keep_up_to(block.place.origin.front());
    join.blocks.push_back(block);
    end = block.place.origin.front() + block.place.extent.front();
  }
  keep_up_to(old.shape().front());
  return Value::joined(name, old.dtype(), old.shape(), std::move(join));
}

std::vector<ValuePtr> PartedFolder::values_of(size_t number, const Changes& changes,
                                              Casts& casts) const {
  std::vector<ValueSource> sources = value_sources_[number];
  for (const auto& [tensor, find_shares] : partitioned_) {
    for (Share& share : find_shares.in_part(number)) {
      const size_t stored = share.stored.entry;
      sources[stored].shares.emplace_back(tensor, std::move(share));
    }
  }
  std::vector<ValuePtr> values;
  for (const ValueSource& source : sources) {
    ValuePtr value = source.entry ? changes.values[*source.entry] : nullptr;
    if (!source.shares.empty())
      value = join_shares({number, values.size()}, source, changes, casts);
    values.push_back(std::move(value));
  }
  return values;
}

void PartedFolder::add_to_layout(const FolderPart& part, Layout own, Layout& layout) const {
  for (OutputFile& file : own.files) {
    file.name = file.name.empty() ? part.name : (fs::path(part.name) / file.name).native();
    layout.files.push_back(std::move(file));
  }
  for (const std::string& name : part.companion_files)
    layout.files.push_back(copy_side_file(path, name));
  layout.diagnostics.add(own.diagnostics);
}

Layout PartedFolder::lay_out(const Changes& changes) const {
  check_changes(changes);
  Layout layout;
  SideFiles left_out = others_;
  Casts casts;
  const auto lasting = std::make_shared<const LastingChanges>(changes);
  for (size_t number = 0; number < parts_.size(); ++number) {
    const FolderPart& part = parts_[number];
    if (changes.drop_optimizer && part.use >= FolderPart::Use::resuming) continue;
    if (changes.drops(part.key)) continue;
    const std::vector<ValuePtr> values = values_of(number, changes, casts);
    // A trainer would resume from the donor's weights, and never see the average.
    if (part.use == FolderPart::Use::resuming &&
        std::ranges::count(values, nullptr) == std::ssize(values)) {
      left_out.stale.push_back(part.name);
      continue;
    }
    Layout own = lay_out_part(part, values, changes);
    // Every rank has a share of every partitioned tensor, so all the ranks' ranges together could
    // take gigabytes.
    if (!partitioned_.empty() && !own.is_folder()) {
      own.files.front().defer([this, number, lasting] {
        Casts own_casts;
        const std::vector<ValuePtr> again = values_of(number, lasting->changes, own_casts);
        return std::move(lay_out_part(parts_[number], again, lasting->changes).files.front());
      });
    }
    add_to_layout(part, std::move(own), layout);
  }
  for (const std::string& name : others_.copied) {
    if (changes.drop_optimizer && is_optimizer_file(name)) continue;
    layout.files.push_back(copy_side_file(path, name));
  }
  for (const auto& [name, text] : replaced_) {
    if (!text.empty()) layout.files.push_back(OutputFile::of_bytes(name, text));
  }
  layout.diagnostics.add(left_out.diagnostics());
  layout.diagnostics.add(unread_);
  check_in_place();  // Check again, because copying has only just opened the side files.
  return layout;
}

}  // namespace ckavg
