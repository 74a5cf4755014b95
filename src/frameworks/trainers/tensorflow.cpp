// TensorFlow's savers, and so OpenNMT-tf and THUMT, name a bundle PREFIX-500. The file "checkpoint"
// beside them says which is the latest.

#include "formats/tensorflow/state_file.h"
#include "frameworks/profile.h"

namespace ckavg {
namespace {

bool recognises(const Evidence& evidence) { return evidence.format == "tensorflow"; }

std::string read_latest(const std::filesystem::path& run) {
  return tensorflow::read_state(run).latest;
}

}  // namespace

extern const Profile kTensorFlow = {
    .name = "tensorflow", .recognises = recognises, .read_latest = read_latest};

}  // namespace ckavg
