#!/bin/sh
# Fills an image, for both the Dockerfile and the Apptainer definition. Run it in a copy of the source.
#   install.sh dependencies|csrun [PIP_OPTION ...]
set -eu
step=$1
shift
prefix=/opt/csrun

case $step in
dependencies)
    if ! { command -v g++ && python3 -c 'import ensurepip'; } >/dev/null 2>&1; then
        apt-get update
        DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ python3-venv
        rm -rf /var/lib/apt/lists/*
    fi
    python3 -c 'import sys; sys.version_info >= (3, 11) or sys.exit("The base image needs Python 3.11 or newer.")'
    python3 -m venv $prefix
    python3 -c 'import configparser as c; s = c.ConfigParser(); s.read("setup.cfg"); print(s["options"]["install_requires"])' |
        $prefix/bin/pip install --no-cache-dir --constraint constraints.txt --requirement /dev/stdin "$@"
    ;;
csrun)
    $prefix/bin/pip install --no-cache-dir --no-deps "$@" .
    ;;
esac
