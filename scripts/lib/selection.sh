# shellcheck shell=bash disable=SC2154 # setup.sh, which is sourced first, sets the variables.
# Runs a few tests on the development build, and builds only what those tests need.

# Prints a GoogleTest filter for all the suites that the given source files define.
filter_for_files() {
  sed -nE 's/^(TYPED_)?TEST(_[FP])?\((\w+),.*/\3.*:*\/\3.*:\3\/*/p' "$@" | sort -u | paste -sd :
}

# run_selected_unit_tests FILTER [ARGS]
run_selected_unit_tests() {
  local filter=$1 program=unit_tests
  shift
  # The tests of the tensor API are a program of their own, which is slow to compile.
  if [[ :$(filter_for_files "$root"/tests/libtorch/*_test.cpp) == *":${filter%%.*}."* ]]; then
    program=libtorch_tests
  fi
  build_preset dev "$build/dev" "$program"
  local command=("$build/dev/bin/$program" "--gtest_filter=$filter")
  # GoogleTest reports success when a filter matches nothing.
  [[ $("${command[@]}" --gtest_list_tests) == *$'\n  '* ]] ||
    die "'$filter' is not an area, a file or the name of a test." \
      "The name of a parameterised test has a prefix and a suffix, so try '*$filter*'"
  CKAVG_HISTORIES=${CKAVG_HISTORIES:-40} "${command[@]}" --gtest_brief=1 "$@"
}

# run_selected_python_tests PATH[::NAME] [ARGS]
run_selected_python_tests() {
  local targets=(ckavg faults) launcher=() pytest=(-m pytest -q) environment
  install_dependencies
  local python=$dev/bin/python
  [[ ! -d $1 ]] || pytest=("${parallel_pytest[@]}")
  case $1 in
    "$root"/tests/servers* | "$root"/tests/public* | "$root"/tests/packages* | "$root"/tests/aarch64*)
      die "these tests need more than the development build, so use --servers, --public, --packages or --aarch64"
      ;;
    "$root"/tests/frameworks/test_*)
      environment=${1##*/test_}
      environment=${environment%%[_.]*}
      conda_environment "$environment" "$environment"
      [[ $environment != trainers ]] || overlay trainers transformers4
      [[ $environment != jax ]] || overlay jax orbax11
      python=$deps/$environment/bin/python
      launcher=(env "PATH=$deps/$environment/bin:$PATH")
      targets+=(print_state_dict)
      ;;
    "$root"/tests/remote*)
      install_seaweedfs
      targets+=(unit_tests measure) launcher=(without_network)
      ;;
    *) targets+=(ckavg_posix) ;;
  esac
  build_preset dev "$build/dev" "${targets[@]}"
  CKAVG_BUILD=$build/dev "${launcher[@]}" "$python" "${pytest[@]}" "$@"
}

# run_selection SELECTION [ARGS], as the top of scripts/test describes them.
run_selection() {
  local selection=$1 file=${1%%::*} path sources
  shift
  if [[ -e $root/tests/$file ]]; then
    path=$(realpath -s "$root/tests/$file")
  elif [[ -e $file ]]; then
    path=$(realpath -s "$file")
  elif [[ $file == *.py || $file == *.cpp ]]; then
    die "there is no file $file"
  else
    run_selected_unit_tests "$selection" "$@"
    return
  fi
  mapfile -t sources < <(find "$path" -name '*_test.cpp')
  if ((${#sources[@]})); then
    run_selected_unit_tests "$(filter_for_files "${sources[@]}")" "$@"
  else
    run_selected_python_tests "$path${selection#"$file"}" "$@"
  fi
}
