#!/usr/bin/env bash
# Builds tests for Windows with MinGW, and runs them under Wine. Its arguments go to `cargo test`. It needs Debian.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/toolchain.sh
need_packages wine wine64 gcc-mingw-w64-x86-64-win32
target=x86_64-pc-windows-gnu

# Building the standard library leaves out the objects that start and end a program.
objects=$work/rust/lib/rustlib/$target/lib
mkdir -p "$objects"
for name in rsbegin rsend; do
    RUSTC_BOOTSTRAP=1 rustc --target $target --emit obj -o "$objects/$name.o" \
        "$work/rust/lib/rustlib/src/rust/library/rtstartup/$name.rs"
done

# Debian's Wine lacks the library from which Rust takes random bytes.
mkdir -p "$work/libraries"
x86_64-w64-mingw32-gcc -shared -x c - -o "$work/libraries/bcryptprimitives.dll" <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) { return RtlGenRandom(bytes, count); }
C

export WINEPREFIX=$work/wine WINEPATH=$work/libraries WINEDEBUG=-all CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
test_from_source $target "$@"
