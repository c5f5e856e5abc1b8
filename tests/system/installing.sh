# What the scripts for other systems share. PYTHON is this machine's, with the test extra.
PYTHON="${PYTHON:-python3}"

debian_packages() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq && $sudo apt-get install -y -qq --no-install-recommends "$@"
}

dependencies() {
    "$PYTHON" -c "import tomllib
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
}

# What an installation follows from. It is made again when this changes.
recipe() {
    dependencies && cat tests/system/installing.sh "tests/system/$(basename "$0")"
}

# FOLDER PIP_OPTIONS... -- MORE_PACKAGES...
packages_for() {
    local pip=("$PYTHON" -m pip install --quiet --no-warn-conflicts --target "$1" --only-binary :all: --python-version 3.11) needed
    shift
    while [ "$1" != -- ]; do pip+=("$1") && shift; done
    shift
    mapfile -t needed < <(dependencies)
    "${pip[@]}" "${needed[@]}" pytest pytest-xdist hypothesis sympy networkx jinja2 flatbuffers
    # pip would resolve their dependencies for this machine, which for PyTorch means CUDA.
    "${pip[@]}" --no-deps "$@"
}

# Downloads it here, and prints the folder of the hub's cache.
fetch_voice() {
    PYTHONPATH=tests "$PYTHON" -c "from huggingface_hub import constants
from support.piper import voice_feeds, voice_path
voice_path('medium'), voice_feeds('medium')
print(constants.HF_HUB_CACHE)"
}
