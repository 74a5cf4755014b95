// TensorFlow's savers, and so OpenNMT-tf and THUMT, name a bundle PREFIX-500. The file "checkpoint"
// beside them says which is the latest.

#include "formats/tensorflow/state_file.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool is_tensorflow(const Evidence& evidence) { return evidence.format == "tensorflow"; }

std::string read_tensorflow_latest(const std::filesystem::path& run) {
  return tensorflow::read_state(run).latest;
}

}  // namespace

extern const Profile kTensorFlow = {
    .name = "tensorflow", .recognises = is_tensorflow, .read_latest = read_tensorflow_latest};

}  // namespace ckavg
