# shellcheck shell=bash disable=SC2154 # setup.sh, which is sourced first, sets the variables.
# Prepares ckavg as other machines get it: installed by pip, and built for Arm. The tests then only
# have to run it, and need no network.

as_root=()
((EUID == 0)) || as_root=(sudo)

# Runs a command quietly, and says how long it took.
timed() {
  local what=$1 start=$SECONDS
  shift
  quietly "$@"
  say "$what took $((SECONDS - start)) s"
}

# Leaves in build/packages the release, an environment for each way of installing, and a minimal
# Debian that has the wheel.
install_packages() {
  local packages=$build/packages
  "${as_root[@]}" rm -rf --one-file-system "$packages"
  mkdir -p "$packages/left-behind"
  conda_environment lint lint # For mypy, which stands in for an editor.
  "$root/scripts/release" "$packages/dist" >/dev/null

  quietly "$dev/bin/python" -m venv "$packages/from-wheel"
  timed "installing the wheel" "$packages/from-wheel/bin/pip" install --no-index "$packages"/dist/*.whl

  # Every place where the build could leave something is moved to where a test can weigh it.
  quietly "$dev/bin/python" -m venv "$packages/from-git"
  timed "installing the last commit from git" env {TMPDIR,XDG_CACHE_HOME,MAMBA_ROOT_PREFIX}="$packages/left-behind" \
    "$packages/from-git/bin/pip" install "git+file://$root"

  system_packages debootstrap
  quietly "${as_root[@]}" debootstrap --variant=minbase --include=python3-venv bookworm "$packages/debian"
  "${as_root[@]}" cp "$packages"/dist/*.whl "$packages/debian/tmp"
  quietly "${as_root[@]}" env -i PATH=/usr/sbin:/usr/bin chroot "$packages/debian" sh -c \
    'python3 -m venv /opt/ckavg && /opt/ckavg/bin/pip install --no-index /tmp/*.whl'
}

# Builds build/aarch64/bin/ckavg against Debian's libraries for Arm, which go into .deps/aarch64.
build_for_aarch64() {
  local sysroot=$deps/aarch64 link
  local libraries=libc6-dev,libstdc++6,libfmt-dev,libcxxopts-dev,nlohmann-json3-dev,libisal-dev
  libraries+=,zlib1g-dev,libsnappy-dev,libzstd-dev,libmsgpack-cxx-dev,libyaml-dev,libpcre2-dev,libssl-dev
  system_packages g++-aarch64-linux-gnu qemu-user mmdebstrap
  if [[ $(cat "$sysroot/.specs" 2>/dev/null) != "$libraries" ]]; then
    rm -rf "$sysroot"
    quietly mmdebstrap --variant=extract --architectures=arm64 "--include=$libraries" bookworm "$sysroot"
    # A link to an absolute path would lead out to this machine's own libraries.
    find "$sysroot/usr/lib" -lname '/*' | while read -r link; do
      ln -sfnr "$sysroot$(readlink "$link")" "$link"
    done
    # So would the paths in Debian's description of Snappy for CMake.
    sed -i "s|\"/usr|\"\${CMAKE_SYSROOT}/usr|" "$sysroot"/usr/lib/*/cmake/Snappy/SnappyTargets*.cmake
    echo "$libraries" >"$sysroot/.specs"
  fi
  # Only torch's own folders, since the environment's other headers are for other versions.
  mkdir -p "$sysroot/torch"
  ln -sfn "$dev"/include/{ATen,c10,torch,sleef.h} "$sysroot/torch"
  quietly cmake -S "$root" -B "$build/aarch64" -G Ninja --toolchain cmake/aarch64.cmake \
    "-DCMAKE_SYSROOT=$sysroot" "-DLibTorch_INCLUDE_DIR=$sysroot/torch" -DCKAVG_LIBTORCH=OFF -DCKAVG_REMOTE=OFF
  quietly cmake --build "$build/aarch64" --parallel "$cores" --target ckavg
}
