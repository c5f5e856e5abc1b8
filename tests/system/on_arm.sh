#!/usr/bin/env bash
# Runs pytest, with these arguments, in Debian's Python for aarch64 under qemu.
set -euo pipefail
cd "$(dirname "$0")/../.."
root="${XDG_CACHE_HOME:-$HOME/.cache}/convflow-aarch64"
. tests/system/installing.sh
debian_packages qemu-user mmdebstrap

if ! cmp -s <(recipe) "$root/ready"; then
    rm -rf "$root"
    mkdir -p "$root"
    # With no mirror named, it reads this machine's own list of sources.
    cat /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources 2>/dev/null >"$root.sources" || true
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include=python3,libstdc++6,libgomp1,zlib1g \
        "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$root" "$root.sources"
    rm -rf "$root/dev"  # qemu would prefer it to this machine's, and it has no terminals
    packages_for "$root/packages" --platform=manylinux{_2_28,_2_27,_2_26,_2_24,2014}_aarch64 -- torch==2.6.0 silero-vad
    recipe >"$root/ready"
fi

# With this script as its name, the interpreter can start copies of itself.
cat >"$root/python" <<EOF
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L "$root" -0 "\$0" "$root/usr/bin/python3.11" "\$@"
EOF
chmod +x "$root/python"
export CONVFLOW_TEST_PEER="$(command -v "$PYTHON")" HYPOTHESIS_PROFILE=emulated
HF_HUB_CACHE="$(fetch_voice)" HF_HUB_OFFLINE=1 PYTHONHOME="$root/usr" PYTHONPATH="$PWD/src:$root/packages" \
    exec "$root/python" -m pytest "$@"
