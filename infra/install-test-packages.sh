#!/bin/sh
# Install the Debian packages that the tests need and this machine lacks.
set -eu
PATH=$PATH:/usr/sbin:/sbin

missing=""
need() { command -v "$1" >/dev/null 2>&1 || missing="$missing $2"; }
need redis-server redis-server
need pgbouncer pgbouncer
need bwrap bubblewrap
need podman podman
need runc runc
need iptables iptables
need mmdebstrap mmdebstrap
need ip iproute2
need git git
need ps procps
need openssl openssl
need chromium chromium
need soffice libreoffice-calc-nogui
need catatonit catatonit
need setpriv util-linux
for helper in netavark aardvark-dns; do [ -x "/usr/lib/podman/$helper" ] || need "$helper" "$helper"; done
[ -x /usr/bin/python3 ] || missing="$missing python3"
ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || need initdb postgresql
[ -n "$missing" ] || exit 0

if ! command -v apt-get >/dev/null 2>&1; then
    echo "The tests need these packages; install them, and run this again:$missing" >&2
    exit 1
fi
echo "Installing Debian packages for the tests:$missing"
sudo=""
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing >/dev/null
