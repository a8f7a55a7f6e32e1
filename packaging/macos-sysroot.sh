#!/bin/sh
# Usage: macos-sysroot.sh FOLDER PYTHON
# Lays out in FOLDER what a build for macOS needs: the tools of the `ziglang` package that PYTHON
# has, and for each library in require.sh, Debian's headers and a stub that lists its functions.
# What is linked against those stubs cannot run.
set -eu

mkdir -p "$1/bin" "$1/include" "$1/lib"
root=$(realpath "$1")
zig=$("$2" -c 'import ziglang; print(ziglang.__path__[0])')/zig

write_tool() { # NAME ARGUMENTS
    printf '#!/bin/sh\nZIG_GLOBAL_CACHE_DIR="%s" exec "%s" %s "$@"\n' "$root/cache" "$zig" "$2" \
        >"$root/bin/$1"
    chmod +x "$root/bin/$1"
}
write_tool cc 'cc -target aarch64-macos'
write_tool ar ar
write_tool ranlib ranlib

write_stub() { # MODULE
    library=$(pkg-config --variable=libdir "$1")/$(pkg-config --libs-only-l "$1" |
        sed 's/-l\([^ ]*\).*/lib\1.so/')
    cat >"$root/lib/$1.tbd" <<END
--- !tapi-tbd
tbd-version: 4
targets: [ arm64-macos ]
install-name: /opt/homebrew/lib/$(basename "$library" .so).dylib
exports:
  - targets: [ arm64-macos ]
    symbols: [ $(nm -D --defined-only -j "$library" | sed 's/@.*//; s/^/_/' | paste -sd,) ]
...
END
    cat >"$root/lib/$1.pc" <<END
Name: $1
Description: A stub
Version: $(pkg-config --modversion "$1")
Cflags: -I$root/include
Libs: $root/lib/$1.tbd
END
}

awk '$1 == "build" && $3 == "library" { print $2, $4 }' "$(dirname "$0")/require.sh" |
    while read -r package module; do
        dpkg -L "$package" | sed -n 's|^\(/usr/include/\([^/]*-linux-gnu/\)\{0,1\}[^/]*\)/*.*|\1|p' |
            sort -u | grep -v -e '-linux-gnu$' | xargs ln -sft "$root/include"
        write_stub "$module"
    done
