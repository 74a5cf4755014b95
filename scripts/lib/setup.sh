# shellcheck shell=bash
# Installs dependencies into .deps/ and builds into build/. The other scripts source this.
#
#   CKAVG_DEPS=DIR       keep the environments elsewhere
#   CKAVG_SETUP=system   use the system's packages and pip, even where conda is there

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
deps=${CKAVG_DEPS:-$root/.deps}
build=$root/build
# nproc would take the tests' limit on OpenMP's threads for the number of cores.
cores=$(env -u OMP_NUM_THREADS nproc)
# Tests often wait for the disk or for a server, so one more of them runs than there are cores.
# shellcheck disable=SC2034 # The scripts that source this use it.
parallel_pytest=(-m pytest -q -n $((cores + 1)) --dist worksteal)
# The environments are installed without bytecode, since the tests import few of their modules.
# Python must then be free to keep the bytecode of those that are imported.
export MAMBA_COMPILE_PYC=false
unset PYTHONDONTWRITEBYTECODE

system_libraries=(g++ libfmt-dev libcxxopts-dev nlohmann-json3-dev libisal-dev zlib1g-dev
  libsnappy-dev libzstd-dev libmsgpack-cxx-dev libyaml-dev libpcre2-dev libssl-dev
  libcurl4-openssl-dev libpugixml-dev)
torch_requirement='torch==2.14.*'

say() { echo "ckavg: $*" >&2; }

die() {
  say "$*"
  exit 1
}

# Runs a command, and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || {
    tail -n 60 <<<"$output" >&2
    die "$1 failed"
  }
}

# Runs a command where it can reach only this machine, if the system allows a network namespace.
without_network() {
  local apart=(unshare --net --map-root-user "$dev/bin/python" "$root/scripts/lib/loopback.py")
  if "${apart[@]}" true 2>/dev/null; then
    "${apart[@]}" "$@"
  else
    say "this system allows no network namespace, so the tests run without one"
    "$@"
  fi
}

conda_tool() {
  [[ ${CKAVG_SETUP:-} != system ]] || return 1
  type -P micromamba || type -P mamba || type -P conda
}

# Makes .deps/NAME from the given lists in scripts/environments, unless it has them already. What
# conda-forge lacks is listed in NAME.pypi.
conda_environment() {
  local prefix=$deps/$1 from_pypi=$root/scripts/environments/$1.pypi tool list stamp specs=()
  shift
  tool=$(conda_tool) || die "this needs micromamba, mamba or conda"
  for list in "$@"; do
    mapfile -t -O "${#specs[@]}" specs < <(grep -v '^#' "$root/scripts/environments/$list.txt")
  done
  [[ $(uname -m) == x86_64 ]] || specs=("${specs[@]/linux-64/linux-$(uname -m)}")
  stamp="${specs[*]}$(cat "$from_pypi" 2>/dev/null || true)"
  [[ $(cat "$prefix/.specs" 2>/dev/null) != "$stamp" ]] || return 0
  say "installing $* from conda-forge into $prefix"
  rm -rf "$prefix"
  quietly "$tool" create --yes --quiet --prefix "$prefix" --override-channels \
    --channel conda-forge "${specs[@]}"
  if [[ -f $from_pypi ]]; then
    # DeepSpeed is built on installing, and then compiles nothing for a GPU.
    quietly env DS_ACCELERATOR=cpu DS_BUILD_OPS=0 "$prefix/bin/python" -m pip install --no-deps \
      --no-build-isolation --no-compile --requirement "$from_pypi"
  fi
  echo "$stamp" >"$prefix/.specs"
}

# Installs the packages of NAME.pypi into the plain folder .deps/NAME, with the Python of an
# environment: overlay ENVIRONMENT NAME
overlay() {
  local python=$deps/$1/bin/python folder=$deps/$2 list=$root/scripts/environments/$2.pypi
  ! cmp -s "$list" "$folder/.specs" || return 0
  say "installing $2 with pip into $folder"
  rm -rf "$folder"
  quietly "$python" -m pip install --no-deps --no-build-isolation --no-compile --target "$folder" \
    --requirement "$list"
  cp "$list" "$folder/.specs"
}

system_packages() {
  local missing=() package sudo=()
  if ! type -P apt-get >/dev/null; then
    say "no apt-get here, so assuming that you have the equivalents of: $*"
    return 0
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  say "installing ${missing[*]} with apt-get"
  quietly "${sudo[@]}" apt-get update
  quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes "${missing[@]}"
}

virtual_environment() {
  local prefix=$deps/$1
  shift
  [[ $(cat "$prefix/.specs" 2>/dev/null) != "$*" ]] || return 0
  say "installing $* with pip into $prefix"
  quietly python3 -m venv --clear "$prefix"
  quietly "$prefix/bin/python" -m pip install "$@"
  echo "$*" >"$prefix/.specs"
}

# Sets `dev` to the development environment, and `toolchain` to what CMake needs to use it.
install_dependencies() {
  if conda_tool >/dev/null; then
    dev=$deps/dev
    conda_environment dev build dev
    toolchain=("-DCMAKE_CXX_COMPILER=$dev/bin/g++" "-DCMAKE_PREFIX_PATH=$dev")
  else
    dev=$deps/venv
    system_packages "${system_libraries[@]}" cmake ninja-build python3-venv libgtest-dev libgmock-dev \
      zsh fish
    virtual_environment venv "$torch_requirement" numpy safetensors omegaconf h5py pytest pytest-xdist \
      tensorstore msgpack
    toolchain=("-DCMAKE_PREFIX_PATH=$(echo "$dev"/lib/python3*/site-packages/torch)")
  fi
  PATH=$dev/bin:$PATH
}

# Builds the given targets. Only errors are shown, so that the command's own output stays clean.
build_targets() { build_preset release "$build" "$@"; }

# Builds targets with a preset of CMakePresets.json: build_preset PRESET FOLDER TARGET...
build_preset() {
  local preset=$1 folder=$2 stamp
  shift 2
  install_dependencies
  stamp="${toolchain[*]} $(cat "$dev/.specs" "$root/CMakePresets.json")"
  if [[ $(cat "$folder/.toolchain" 2>/dev/null) != "$stamp" ]]; then
    say "building in $folder, which takes a few minutes the first time"
    quietly cmake --fresh --preset "$preset" -S "$root" -B "$folder" "-DCKAVG_WERROR=${CI:-OFF}" \
      "${toolchain[@]}"
    echo "$stamp" >"$folder/.toolchain"
  fi
  quietly cmake --build "$folder" --parallel "$cores" --target "$@"
}

# Runs a GoogleTest program, with a share of its tests on each core.
run_in_shards() {
  seq 0 $((cores - 1)) |
    GTEST_TOTAL_SHARDS=$cores xargs -P "$cores" -I {} env "GTEST_SHARD_INDEX={}" "$@" --gtest_brief=1
}

# Builds targets with clang in build/NAME, and sets `sanitized` to that folder:
#
#   build_sanitized NAME SANITIZERS OPTIMISED TARGET...
#
# OPTIMISED is `all`, or `hot` for only the folders in which the tests spend most of their time.
build_sanitized() {
  sanitized=$build/$1
  local flags="-gline-tables-only -D_GLIBCXX_ASSERTIONS -fsanitize=$2 -fno-sanitize-recover=all"
  local level=-O1 only_hot=OFF
  [[ $3 == all ]] || level=-O0 only_hot=ON
  shift 3
  install_dependencies
  conda_environment clang clang
  quietly cmake -S "$root" -B "$sanitized" -G Ninja -DCMAKE_BUILD_TYPE=None -DCKAVG_LIBTORCH=OFF \
    -DCKAVG_TESTS=ON -DCKAVG_FUZZER=ON -DCKAVG_PRECOMPILE_HEADERS=ON "-DCMAKE_PREFIX_PATH=$dev" \
    "-DCMAKE_CXX_COMPILER=$deps/clang/bin/clang++" "-DCMAKE_CXX_FLAGS=$level $flags" \
    "-DCKAVG_OPTIMISE_HOT_FOLDERS=$only_hot"
  quietly cmake --build "$sanitized" --parallel "$cores" --target "$@"
}
