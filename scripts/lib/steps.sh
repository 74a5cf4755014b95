# shellcheck shell=bash disable=SC2154 # setup.sh, which is sourced first, sets the variables.
# The steps of scripts/test and scripts/sanitize. Those scripts run them in turn, and .ci/run runs
# several at once. Each step expects the root as the current folder, after install_dependencies.

frameworks=(fairseq trainers tensorflow jax)
export OMP_NUM_THREADS=1

# The unit tests, and every folder of Python tests that needs only the development environment.
test_locally() {
  run_in_shards "$build/bin/unit_tests"
  "$build/bin/libtorch_tests" --gtest_brief=1
  "$dev/bin/python" "${parallel_pytest[@]}" tests --ignore=tests/{remote,servers,frameworks,public,packages,aarch64}
}

install_seaweedfs() { conda_environment seaweedfs seaweedfs; }

test_remote() {
  without_network "$dev/bin/python" "${parallel_pytest[@]}" tests/remote
}

# Ceph comes from Debian, since conda-forge has no build of it.
test_servers() {
  conda_environment rclone rclone
  conda_environment garage garage
  system_packages radosgw ceph-mon ceph-osd
  without_network "$dev/bin/python" -m pytest -q tests/servers
}

# Merges into every architecture of transformers 5 and 4, where CI takes one of each family.
test_architectures() {
  conda_environment trainers trainers
  overlay trainers transformers4
  printf '%s\0' tests/frameworks/test_trainers_architectures*.py |
    CKAVG_ARCHITECTURES=all HF_HUB_OFFLINE=1 xargs -0 -n 1 -P "$cores" "$deps/trainers/bin/python" -m pytest -q
}

# The libraries of public trainers that have no profile.
test_public() {
  conda_environment trainers trainers
  overlay trainers public
  without_network "$deps/trainers/bin/python" -m pytest -q tests/public
}

install_frameworks() {
  local name
  for name in "${frameworks[@]}"; do
    conda_environment "$name" "$name"
  done
  overlay trainers transformers4
  overlay jax orbax11
}

# Each file gets a process of its own, since trainers keep global state.
test_frameworks() {
  local name file
  for name in "${frameworks[@]}"; do
    for file in tests/frameworks/test_"$name"*.py; do
      printf '%s\0' "PATH=$deps/$name/bin:$PATH" python -m pytest -q "$file"
    done
  done | xargs -0 -n 6 -P "$cores" env
}

# UBSan's object-size check works only in optimised code.
build_asan() { build_sanitized asan address,undefined all unit_tests ckavg fuzzer faults; }

build_tsan() { build_sanitized tsan thread hot unit_tests ckavg faults; }

# Runs a command with the settings for the sanitized build in build/NAME: sanitized_run NAME COMMAND...
sanitized_run() {
  local -x CKAVG_BUILD=$build/$1 CKAVG_HISTORIES=40 TSAN_OPTIONS=halt_on_error=1
  # The exit status is not 1, which a test that expects a refusal would accept.
  local -x ASAN_OPTIONS=exitcode=66 UBSAN_OPTIONS=exitcode=66
  shift
  "$@"
}

# Each sanitizer's Python tests share one run of pytest, because every worker of a run spends seconds
# importing torch. The heavy tests run the command thousands of times, or on gigabytes.
test_asan() {
  sanitized_run asan run_in_shards "$build/asan/bin/unit_tests"
  sanitized_run asan without_network "$dev/bin/python" "${parallel_pytest[@]}" -m "not heavy" \
    -k "not (test_buckets.py and aws)" tests/remote/test_{buckets,s3,aws_keys,habits,gcs,hub,web}.py \
    tests/e2e/test_{values,structure,torch_files,pickles,conformance,ring,watch,search,selection,version_1,reading,pytrees,alignment,adapters,weighting,scores,tensor_sets,run_layouts,merging,merging_adapters,merging_outputs,mergekit_files}.py
}

test_tsan() {
  # The other tests of these two files differ in what is planned, and not in what the threads do.
  local conformance="not test_conformance.py or the_mean or conversions or depend_only"
  local faults="not test_faults.py or (storm or lasting) and not aws"
  sanitized_run tsan run_in_shards "$build/tsan/bin/unit_tests" --gtest_filter='-*Sweep*'
  sanitized_run tsan without_network "$dev/bin/python" "${parallel_pytest[@]}" -m "not heavy" \
    -k "($conformance) and ($faults)" \
    tests/remote/test_faults.py tests/e2e/test_{values,ring,watch,search,selection,reading,conformance,merging,merging_adapters,merging_outputs,pytrees}.py
}
