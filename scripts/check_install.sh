#!/usr/bin/env bash
# Install the committed project from a wheel and from a git URL, each in a new environment outside the checkout,
# and run the demo through the command and through papermill.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export RSLR_CACHE="$scratch/cache" RSLR_DATA="$scratch/data"
unset PYTHONPATH

check() {
    echo "== $1"
    mkdir "$1" && cd "$1"
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet --no-compile "$2"
    env/bin/rslr run --task demo --epochs 1 --warmup-epochs 1
    env/bin/rslr notebooks
    # Stock papermill refuses this command only in a terminal, so give it one.
    PATH="$PWD/env/bin:$PATH" python -c 'import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))' \
        papermill nbs/run_task.ipynb -p task demo -p epochs 1 -p warmup_epochs 1 </dev/null
    ls runs/demo-*/record.json runs/notebooks/*.ipynb
    cd .. && rm -rf "$1"
}

git clone --quiet "$checkout" clone
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir dist ./clone
check wheel "$scratch"/dist/rslr-*.whl
check git "git+file://$checkout"
echo "Both installs work."
