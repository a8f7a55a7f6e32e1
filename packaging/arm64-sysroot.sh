#!/bin/sh
# Usage: arm64-sysroot.sh FOLDER
# Unpacks Debian's arm64 builds of the libraries in require.sh into FOLDER, from this machine's
# package sources. It installs nothing, and needs no root.
set -eu

mkdir -p "$1"
root=$(realpath "$1")
work=$root/apt
mkdir -p "$work/lists/partial" "$work/archives/partial" "$root/usr/lib"
ln -sfn usr/lib "$root/lib"
: >"$work/status" # nothing counts as installed, so every dependency is fetched

arm64_apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=true \
        -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$work" -o Dir::State="$work" \
        -o Dir::State::status="$work/status" "$@"
}

libraries=$(awk '$3 == "library" { print $2 }' "$(dirname "$0")/require.sh")
# One unreachable source fails the update, yet leaves the others usable.
arm64_apt update || true
# shellcheck disable=SC2086 # one word a package
arm64_apt install --download-only --no-install-recommends libc6-dev $libraries || {
    echo "The arm64 libraries could not be fetched. Debian's sources have them; Ubuntu keeps" \
        "them apart, on ports.ubuntu.com." >&2
    exit 1
}
for package in "$work"/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
done
rm -r "$work"
