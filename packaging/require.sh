#!/bin/sh
# Usage: require.sh GROUP...
# Names the tools and libraries of those groups that are missing. On Debian and Ubuntu it installs
# them, through sudo if need be; elsewhere it fails, unless all of them are optional.
set -eu

# Group, Debian package, how to look for it, what to look for, and whether it is optional.
NEEDS='
build   build-essential      command cc
build   cmake                command cmake
build   ninja-build          command ninja
build   pkg-config           command pkg-config
build   libjson-c-dev        library json-c
build   libpcre2-dev         library libpcre2-8
build   libmicrohttpd-dev    library libmicrohttpd
build   libutf8proc-dev      library libutf8proc
build   libxxhash-dev        library libxxhash
build   libedit-dev          library libedit    optional
build   libcurl4-openssl-dev library libcurl    optional
build   nettle-dev           library nettle     optional
build   libgloo-dev          file    /usr/include/gloo/context.h optional
build   glslc                command glslc      optional
build   libvulkan-dev        library vulkan     optional
build   libjs-marked         file    /usr/share/javascript/marked/marked.min.js optional
build   libjs-highlight.js   file    /usr/share/javascript/highlight.js/highlight.min.js optional
test    libcmocka-dev        library cmocka
test    openssl              command openssl
page    chromium             command chromium
page    fonts-dejavu-core    file    /usr/share/fonts/truetype/dejavu/DejaVuSans.ttf optional
ranks   libgloo-dev          file    /usr/include/gloo/context.h
ranks   openssh-client       command ssh
ranks   iproute2             command ip
test    groff-base           command groff      optional
test    zsh                  command zsh        optional
arm64   gcc-aarch64-linux-gnu command aarch64-linux-gnu-gcc
arm64   libc6-dev-arm64-cross file    /usr/aarch64-linux-gnu/lib/libc.a
arm64   qemu-user            command qemu-aarch64
python  python3-venv         python  ensurepip
lint    clang-format         command clang-format
lint    clang-tidy           command clang-tidy
lint    shellcheck           command shellcheck
lint    eslint               file    /usr/share/nodejs/eslint
package dpkg-dev             command dpkg-shlibdeps optional
package file                 command file       optional
'

present() {
    case $1 in
    command) command -v "$2" ;;
    file) test -e "$2" ;;
    library) pkg-config --exists "$2" ;;
    python) python3 -c "import $2" ;;
    esac >/dev/null 2>&1
}

packages='' names='' essential=false
while read -r group package kind name optional; do
    case " $* " in *" $group "*) ;; *) continue ;; esac
    present "$kind" "$name" && continue
    packages="$packages $package"
    names="$names  $name ($kind${optional:+, optional}; Debian's $package)
"
    [ -n "$optional" ] || essential=true
done <<END
$NEEDS
END
[ -n "$packages" ] || exit 0
printf 'Missing:\n%s' "$names" >&2

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_packages() {
    echo "Installing them with apt-get." >&2
    # One unreachable source fails the update, yet leaves the others usable.
    as_root apt-get update -qq || true
    # shellcheck disable=SC2086 # one word a package
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $packages
}

# Homebrew's names for Debian's packages. macOS has the others itself, or goes without.
formulae() {
    for package; do
        case $package in
        cmake | shellcheck | clang-format) printf ' %s' "$package" ;;
        ninja-build) printf ' ninja' ;;
        pkg-config) printf ' pkgconf' ;;
        libmicrohttpd-dev | nettle-dev) printf ' %s' "${package%-dev}" ;;
        libjson-c-dev | libpcre2-dev | libutf8proc-dev | libxxhash-dev | libcmocka-dev)
            package=${package#lib}
            printf ' %s' "${package%-dev}"
            ;;
        glslc) printf ' shaderc' ;;
        libvulkan-dev) printf ' vulkan-headers vulkan-loader molten-vk' ;;
        esac
    done
}

if [ "$(uname)" = Linux ] && [ -f /etc/debian_version ]; then
    remedy="Have an administrator run: apt-get install$packages"
    if [ "$(id -u)" = 0 ] || present command sudo; then
        install_packages && exit 0
    fi
elif [ "$(uname)" = Darwin ]; then
    # shellcheck disable=SC2086 # one word a package
    wanted=$(formulae $packages)
    remedy="Xcode's command line tools have the compiler.${wanted:+ Run: brew install$wanted}"
else
    remedy="Install them, with their headers, through this system's package manager."
fi
echo "$remedy" >&2
! $essential
