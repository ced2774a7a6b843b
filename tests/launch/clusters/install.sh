#!/bin/sh
# Installs what the tests of Docker, Apptainer, Kubernetes and Prometheus need, on Debian 12, as root. It starts
# no daemon of its own and skips what is there already. Remove build/clusters to fetch everything afresh.
set -eu
cd "$(dirname "$0")/../../.."
store=$PWD/build/clusters
mkdir -p "$store"
exec 9>"$store/install.lock"
flock 9

system() {
    packages="docker.io containerd runc containernetworking-plugins curl iproute2 mmdebstrap openssl"
    if ! dpkg-query --status $packages >/dev/null 2>&1; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $packages >/dev/null
    fi
    if [ ! -x "$store/prometheus/usr/bin/promtool" ]; then # unpacked, since installing starts a server
        apt-get update -qq
        (cd "$store" && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb prometheus && rm prometheus_*.deb)
    fi
    [ ! -f "$store/base.tar" ] || return 0
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | head -1)
    mmdebstrap --quiet --variant=essential --include=python3-venv,g++ bookworm "$store/part.tar" "$mirror"
    mv "$store/part.tar" "$store/base.tar"
}

programs() {
    [ -x "$store/programs/bin/kubelet" ] || micromamba create --yes --quiet --prefix "$store/programs" \
        --override-channels --channel conda-forge apptainer etcd kubernetes-node kubernetes-server
}

wheels() {
    python3 -c 'import configparser as c; s = c.ConfigParser(); s.read("setup.cfg"); print(s["options"]["install_requires"])' |
        python3 -m pip download --quiet --dest "$store/wheels" --constraint constraints.txt --requirement /dev/stdin setuptools wheel
}

running=
for step in system programs wheels; do
    $step &
    running="$running $!"
done
failed=0
for pid in $running; do
    wait "$pid" || failed=1
done
exit $failed
