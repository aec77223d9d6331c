# Sourced from the root by the scripts that build for other systems. It puts a compiler on the path that has the
# standard library for macOS and Windows, and its source for the other targets.
# A standard library serves only the compiler that built it, so the compiler comes from the same place.
version=1.96.0
work=$PWD/target/ports

if ! command -v micromamba > /dev/null; then
    echo "$0: micromamba is missing: install it as https://mamba.readthedocs.io describes" >&2
    exit 1
fi
if [[ ! -e $work/rust/$version-with-source ]]; then
    rm -rf "$work/rust"
    packages=(rust rust-src rust-std-{"$(uname -m)-unknown-linux-gnu",aarch64-apple-darwin,x86_64-pc-windows-msvc})
    micromamba create -q -y --no-deps -p "$work/rust" -c conda-forge "${packages[@]/%/=$version}"
    touch "$work/rust/$version-with-source"
fi
export PATH=$work/rust/bin:$PATH CARGO_TARGET_DIR=$work

# Installs those of Debian's packages that are missing.
need_packages() {
    dpkg -s "$@" > /dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" > /dev/null
}

# Tests a target whose standard library has to be built first, which cargo counts as unstable.
test_from_source() {
    RUSTC_BOOTSTRAP=1 cargo test --quiet --locked -Zbuild-std --target "$@"
}
