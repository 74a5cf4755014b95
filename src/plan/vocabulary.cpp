#include "plan/vocabulary.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "frameworks/meaning.h"
#include "frameworks/spellings.h"

namespace ckavg {

bool differ_in_vocabulary(const std::string& name, const Shape& a, const Shape& b) {
  if (a == b || a.size() != b.size()) return false;
  const std::optional<size_t> axis = vocabulary_axis(name);
  if (!axis || *axis >= a.size()) return false;
  Shape resized = a;
  resized[*axis] = b[*axis];
  return resized == b;
}

// Returns, for each input, how many rows of its table can be averaged: all the rows, unless another
// input has tokens in rows that are spare in this input.
std::vector<uint64_t> Vocabularies::rows_in_use(const Sum& sum, size_t axis) {
  if (!token_counts_) token_counts_ = count_tokens(inputs_);
  const std::vector<std::optional<uint64_t>>& counts = *token_counts_;
  std::vector<uint64_t> rows;
  std::optional<uint64_t> most_tokens;
  bool is_table = true;  // A tensor with fewer rows than tokens is not a table, whatever its name.
  for (size_t i = 0; i < inputs_.size(); ++i) {
    rows.push_back(sum.from[i]->shape()[axis]);
    most_tokens = std::max(most_tokens, counts[i]);
    is_table = is_table && counts[i] <= rows[i];
  }
  for (size_t i = 0; is_table && i < inputs_.size(); ++i) {
    if (counts[i] && counts[i] < most_tokens) rows[i] = *counts[i];
  }
  return rows;
}

ValuePtr Vocabularies::limit_to_shared_rows(const ValuePtr& mean, const Tensor& own) {
  const Sum& sum = std::get<Sum>(mean->op);
  const std::optional<size_t> axis = vocabulary_axis(mean->name);
  if (!axis || *axis >= own.shape().size() || sum.from.size() != inputs_.size()) return mean;
  const std::vector<uint64_t> rows = rows_in_use(sum, *axis);
  const auto [shared, most] = std::ranges::minmax(rows);
  const uint64_t total = own.shape()[*axis];
  if (shared == most && shared == total) return mean;

  const bool has_spare_rows = std::ranges::all_of(
      sum.from,
      [axis, least = shared](const Tensor* table) { return table->shape()[*axis] > least; });
  if (!align_) {
    const auto fewest = static_cast<size_t>(std::ranges::find(rows, shared) - rows.begin());
    plan_.diagnostics.add(
        Code::vocabulary,
        "{} has only {} tokens, so its spare rows are averaged with the tokens "
        "that another input has added. To keep the donor's rows for those tokens, add --align",
        quote(inputs_[fewest]->path.native()), shared);
    return mean;
  }
  if (has_spare_rows) plan_.corrections.insert("spare-rows");
  report_unshared_rows(mean->name, rows);

  Box averaged = Box::whole(own.shape());
  averaged.extent[*axis] = shared;
  Value shared_rows = *mean;
  shared_rows.shape = averaged.extent;
  Join join{{{averaged, std::make_shared<Value>(std::move(shared_rows)), averaged}}};
  std::set<uint64_t> ends = {total};
  for (const uint64_t count : rows) {
    if (missing_ == Missing::mean && count < total) ends.insert(count);
  }
  for (uint64_t start = shared; const uint64_t end : ends) {
    if (end <= start) continue;
    Box rest = averaged;
    rest.origin[*axis] = start;
    rest.extent[*axis] = end - std::exchange(start, end);
    ValuePtr value = missing_ == Missing::mean ? rows_up_to(end, *mean, own, *axis, rows) : nullptr;
    if (!value) {
      value = Value::cast_to(mean->dtype, Value::copy_of(mean->name, own));
      plan_.diagnostics.add(Code::aligned, "{}{} of {} keep the donor's values",
                            end == total ? "the last " : "", count_of(rest.extent[*axis], "row"),
                            quote(mean->name));
    }
    join.blocks.push_back({rest, value, rest});
  }
  return Value::joined(mean->name, mean->dtype, own.shape(), std::move(join));
}

// Returns the mean of the inputs that use at least `end` rows, or null if their weights sum to 0.
ValuePtr Vocabularies::rows_up_to(uint64_t end, const Value& mean, const Tensor& own, size_t axis,
                                  const std::vector<uint64_t>& rows) {
  const Sum& sum = std::get<Sum>(mean.op);
  std::vector<bool> present;
  for (const uint64_t count : rows) present.push_back(count >= end);
  const std::optional<Arithmetic> how = sum.how->among(present);
  if (!how) return nullptr;
  Shape shape = own.shape();
  shape[axis] = end;
  return Value::sum_of(mean.name, mean.dtype, shape,
                       {sum.from, std::make_shared<Arithmetic>(*how)});
}

// Warns if an input other than the donor has rows that do not reach the output.
void Vocabularies::report_unshared_rows(const std::string& name,
                                        const std::vector<uint64_t>& rows) {
  const auto fewest = static_cast<size_t>(std::ranges::min_element(rows) - rows.begin());
  size_t largest = fewest;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i != donor_ && rows[i] > rows[largest]) largest = i;
  }
  if (largest == fewest || (missing_ == Missing::mean && rows[largest] <= rows[donor_])) return;
  const std::string_view remedy =
      rows[largest] > rows[donor_]
          ? "If that is the fine-tune, make it the donor"
          : "The other rows are the donor's alone. To mix those too, add --missing mean";
  plan_.diagnostics.add(
      Code::partly_aligned, "only the first {} rows of {} are averaged, though {} has {}. {}",
      rows[fewest], quote(name), quote(inputs_[largest]->path.native()), rows[largest], remedy);
}

}  // namespace ckavg
