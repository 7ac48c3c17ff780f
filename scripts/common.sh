# Sourced by the other scripts: moves to the repository's root, and installs what is missing.
# shellcheck shell=bash

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Unpacks the commit $2 into the folder $1. One that is there already is kept, so that cargo does not
# build it again.
unpack() {
    if [ -d "$1" ]; then return; fi
    rm -rf "$1.partial"
    mkdir -p "$1.partial"
    git archive "$2" | tar -xm -C "$1.partial"
    mv "$1.partial" "$1"
}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        fail "this needs root, and there is no sudo: $*"
    fi
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --quiet --no-install-recommends "$@" >&2
}

# One broken source fails the update, yet the install may still work.
apt_update() { as_root apt-get update --quiet >&2 || say "apt-get update failed; trying the install anyway."; }

# Looks where src/testing/binaries.rs does.
have_postgres() {
    local dir
    for dir in \
        "$(dirname "$(command -v initdb || echo /nonexistent/initdb)")" \
        "$(pg_config --bindir 2>/dev/null || echo /nonexistent)" \
        /usr/lib/postgresql/*/bin /usr/pgsql-*/bin \
        {/opt/homebrew,/usr/local}/opt/postgresql@*/bin \
        /Applications/Postgres.app/Contents/Versions/*/bin /usr/local/pgsql/bin; do
        if [ -x "$dir/initdb" ] && [ -x "$dir/postgres" ]; then return 0; fi
    done
    return 1
}

# Debian's package would create and start a system cluster. The setting that stops it is removed
# afterwards, whatever happens.
apt_install_postgres() (
    setting=/etc/postgresql-common/createcluster.d/pgfleet.conf
    apt_update
    apt_install postgresql-common
    trap 'as_root rm -f "$setting"' EXIT
    as_root mkdir -p "$(dirname "$setting")"
    echo 'create_main_cluster = false' | as_root tee "$setting" >/dev/null
    apt_install postgresql
)

need_postgres() {
    if [ -n "${PGFLEET_PG_BIN:-}" ] || have_postgres; then return; fi
    say "Found no Postgres server binaries, so installing them. No server is left running."
    if have apt-get; then
        apt_install_postgres
    elif have dnf; then
        as_root dnf install --assumeyes postgresql-server >&2
    elif have brew; then
        brew install postgresql@17 >&2
    else
        fail "found no apt-get, dnf or brew. Install Postgres, or set PGFLEET_PG_BIN to its bin folder."
    fi
}

need_pgbouncer() {
    if have pgbouncer || [ -x /usr/sbin/pgbouncer ]; then return; fi
    say "Found no PgBouncer, which some tests need, so installing it. No service is left running."
    if have apt-get; then
        apt_update
        apt_install pgbouncer
        # Debian's package starts the service and enables it at boot.
        { as_root /usr/sbin/service pgbouncer stop && as_root /usr/sbin/update-rc.d pgbouncer disable; } >&2 ||
            say "Could not turn off the system's pgbouncer service. The tests do not use it."
    elif have dnf; then
        as_root dnf install --assumeyes pgbouncer >&2 ||
            fail "could not install pgbouncer. On RHEL and its relatives it is in EPEL."
    elif have brew; then
        brew install pgbouncer >&2
    else
        fail "found no apt-get, dnf or brew. Install PgBouncer and put it on PATH."
    fi
}

need_nginx() {
    if have nginx || [ -x /usr/sbin/nginx ]; then return; fi
    say "Found no nginx, which the dashboard's tests need, so installing it. No service is left running."
    if have apt-get; then
        apt_update
        apt_install nginx-light
        { as_root /usr/sbin/service nginx stop && as_root /usr/sbin/update-rc.d nginx disable; } >&2 ||
            say "Could not turn off the system's nginx service. The tests do not use it."
    elif have dnf; then
        as_root dnf install --assumeyes nginx >&2
    elif have brew; then
        brew install nginx >&2
    else
        fail "found no apt-get, dnf or brew. Install nginx and put it on PATH."
    fi
}

# Looks where tests/it/processes/lifecycle.rs does. Only Linux runs the test that needs it.
need_faketime() {
    local library
    [ "$(uname)" = Linux ] || return 0
    for library in /usr/{lib,lib64,lib/*}/{faketime/,}libfaketimeMT.so.1; do
        if [ -e "$library" ]; then return; fi
    done
    say "Found no libfaketime, which one test needs, so installing it."
    if have apt-get; then
        apt_update
        apt_install libfaketime
    elif have dnf; then
        as_root dnf install --assumeyes libfaketime >&2 ||
            fail "could not install libfaketime. On RHEL and its relatives it is in EPEL."
    else
        fail "found no apt-get or dnf. Install libfaketime."
    fi
}

# Looks where tests/it/support/browser.rs does.
need_chromium() {
    if have chromedriver; then return; fi
    say "Found no ChromeDriver, which the dashboard's tests need, so installing it with Chromium."
    if have apt-get; then
        apt_update
        # Ubuntu has another name for it.
        apt_install chromium chromium-driver || apt_install chromium-chromedriver
    elif have dnf; then
        as_root dnf install --assumeyes chromium chromedriver >&2
    elif have brew; then
        brew install --cask google-chrome chromedriver >&2
    else
        fail "found no apt-get, dnf or brew. Install Chromium and ChromeDriver, and put them on PATH."
    fi
}

# diesel, which one test uses, links to it.
need_libpq() {
    if echo 'int main(void) { return 0; }' | cc -x c - -lpq -o /dev/null 2>/dev/null; then return; fi
    say "Found no libpq, which one test needs, so installing it."
    if have apt-get; then
        apt_update
        apt_install libpq-dev
    elif have dnf; then
        as_root dnf install --assumeyes libpq-devel >&2
    elif have brew; then
        brew install libpq >&2
        export PQ_LIB_DIR=${PQ_LIB_DIR:-$(brew --prefix libpq)/lib}
    else
        fail "found no apt-get, dnf or brew. Install libpq with its development files."
    fi
}

have cargo || fail "found no cargo. Install Rust 1.89 or later."
