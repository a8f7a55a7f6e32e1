#!/bin/sh
# Usage: unpack-sshd.sh FOLDER
# Unpacks Debian's sshd into FOLDER, for the tests. Installing it would start a server for the
# whole machine.
set -eu

mkdir -p "$1"
cd "$1"

download() {
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download openssh-server libwrap0
}

download || { apt-get -qq update; download; }
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
