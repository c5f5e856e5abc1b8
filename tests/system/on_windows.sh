#!/usr/bin/env bash
# Runs pytest, with these arguments, in Windows' Python under Wine. It is made for Debian, and needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
root="${XDG_CACHE_HOME:-$HOME/.cache}/convflow-windows"
. tests/system/installing.sh
debian_packages wine wine64

if ! cmp -s <(recipe) "$root/ready"; then
    rm -rf "$root"
    micromamba create --quiet --yes --prefix "$root/python" --platform win-64 --channel conda-forge --override-channels \
        python=3.11 ucrt vc14_runtime
    packages_for "$root/python/Lib/site-packages" --platform win_amd64 -- colorama tzdata onnxruntime torch==2.6.0 silero-vad
    recipe >"$root/ready"
fi

export WINEPREFIX="$root/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;ucrtbase=n,b"
export KMP_AFFINITY=disabled  # PyTorch's OpenMP would ask Wine for what it lacks
[ -d "$WINEPREFIX" ] || wine winecfg -v win10
# Wine 8 lacks the library from which packages in Rust get random numbers. This one forwards to an older function.
if [ ! -e "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" ]; then
    "$PYTHON" -m ziglang cc -target x86_64-windows -c -x c /dev/null -o "$root/empty.obj"
    (cd "$root" && "$PYTHON" -m ziglang lld-link -dll -noentry -export:ProcessPrng=advapi32.SystemFunction036 \
        -out:wine/drive_c/windows/system32/bcryptprimitives.dll empty.obj)
fi
windows_path() { echo "Z:${1//\//\\}"; }
export PYTHONPATH="$(windows_path "$PWD/src")" WINEPATH="$(windows_path "$root/python");$(windows_path "$root/python/Library/bin")"
export HF_HUB_CACHE="$(windows_path "$(fetch_voice)")" HF_HUB_OFFLINE=1
# Its standard streams must be pipes.
true | wine "$root/python/python.exe" -m pytest "$@" 2>&1 | cat
