# shellcheck shell=bash
# Installers for the other scripts to source. Each does nothing once it is satisfied.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/kvferry

say() { echo "${0##*/}: $*" >&2; }

fail() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# apt_install PACKAGE...
apt_install() {
  local package missing=()
  have dpkg-query || fail "this script needs Debian or Ubuntu, to install: $*"
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status} ' "$package" 2>/dev/null) =~ (^| )installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || have sudo || fail "there is no sudo: as root, run apt-get install ${missing[*]}"
  say "installing ${missing[*]}"
  # One unreachable source fails the update, and the install may not need that source.
  as_root apt-get update -qq || say "apt-get update failed; trying the lists that are here"
  as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -o DPkg::Lock::Timeout=300 --no-install-recommends "${missing[@]}"
}

need_rust() {
  have cargo || fail "cargo is not on PATH: install Rust with rustup"
  have cc || apt_install build-essential
}

# Prints the first conda client on PATH, and fails if there is none.
conda_client() {
  type -P micromamba || type -P mamba || type -P conda
}

# installed PREFIX SPEC...: whether an install of exactly these specs ran to its end.
installed() {
  [[ -f $1/.installed && $(<"$1/.installed") == "${*:2}" ]]
}

# install_once INSTALLER PREFIX SPEC...: runs INSTALLER PREFIX SPEC... on an empty PREFIX.
install_once() {
  local installer=$1 prefix=$2
  shift 2
  mkdir -p "$cache"
  (
    # Checkouts share the cache, and may be tested at the same time.
    flock 9
    installed "$prefix" "$@" && exit
    say "installing $* in $prefix"
    rm -rf "$prefix"
    "$installer" "$prefix" "$@"
    echo "$*" >"$prefix/.installed"
  ) 9>"$prefix.lock"
}

from_conda_forge() {
  "$(conda_client)" create --yes --quiet --prefix "$1" --override-channels -c conda-forge "${@:2}"
}

# Unpacks packages without installing them, which would also start their services.
from_debian() {
  local archive
  mkdir -p "$1"
  (cd "$1" && apt-get download -qq "${@:2}" 2>/dev/null) ||
    { as_root apt-get update -qq && (cd "$1" && apt-get download -qq "${@:2}"); }
  for archive in "$1"/*.deb; do
    dpkg-deb --extract "$archive" "$1"
    rm "$archive"
  done
}

from_pypi() {
  python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
  python3 -m venv "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check "${@:2}"
}

# Puts cargo-deny on PATH. Building it would take minutes, so a user's own is the only other way.
need_cargo_deny() {
  local prefix=$cache/cargo-deny spec=cargo-deny=0.19
  if installed "$prefix" "$spec" || conda_client >/dev/null; then
    install_once from_conda_forge "$prefix" "$spec"
    PATH=$prefix/bin:$PATH
  fi
  have cargo-deny || fail "put micromamba, mamba or conda on PATH, or run cargo install cargo-deny"
}

# Lets cudarc find the NVRTC that copy.ptx is made with. Any CUDA 12 driver loads what 12.0 makes.
need_nvrtc() {
  local library
  install_once from_pypi "$cache/nvrtc" nvidia-cuda-nvrtc-cu12==12.0.140
  library=$(find "$cache/nvrtc" -name libnvrtc.so.12)
  # cudarc tries this name first, and would otherwise take an installed toolkit's.
  [[ -e ${library%.12} ]] || ln -sf libnvrtc.so.12 "${library%.12}"
  export LD_LIBRARY_PATH=${library%/*}${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Names a server for the directory's tests. Debian's redis-server package would also start one, and
# the program in redis-tools is the same, under another name.
need_redis() {
  apt_install redis-tools
  mkdir -p "$cache/redis"
  ln -sf /usr/bin/redis-check-rdb "$cache/redis/redis-server"
  export KVFERRY_TEST_DIRECTORY=$cache/redis/redis-server
}

# Activates a CPU build of vLLM, and exports the folder of its language model.
need_vllm() {
  apt_install build-essential libucx0 ca-certificates
  mkdir -p "$cache"
  # The environment holds one checkout's wheel, so the lock is kept until the script ends.
  exec 8>"$cache/vllm.lock"
  flock 8
  scripts/vllm-cpu "$cache/vllm" >&2
  # shellcheck source=/dev/null
  source "$cache/vllm/env"
  export SMOLLM2=$cache/vllm/SmolLM2-135M-Instruct PIP_ROOT_USER_ACTION=ignore
}

# build_wheel FOLDER PROFILE: builds the Python package there, as `pip install` would.
build_wheel() {
  need_rust
  say "building the wheel"
  MATURIN_PEP517_ARGS="--profile $2" python -m pip wheel --quiet --disable-pip-version-check \
    --no-deps --wheel-dir "$1" ./integrations/python
}

install_wheel() {
  python -m pip install --quiet --disable-pip-version-check --no-deps --force-reinstall "$1"
}

# built NAME SELECTION...: builds as `cargo test SELECTION...` would, and prints NAME's path.
built() {
  need_rust
  cargo test --workspace --locked --no-run --message-format json-render-diagnostics "${@:2}" |
    sed -nE "s|.*\"executable\":\"([^\"]*/$1(-[0-9a-f]+)?)\".*|\1|p" | grep .
}

# Prints the folder that cargo builds in, wherever the user has put it.
target_folder() {
  cargo metadata --no-deps --format-version 1 | sed -E 's/.*"target_directory":"([^"]*)".*/\1/'
}
