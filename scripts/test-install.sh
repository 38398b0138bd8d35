#!/usr/bin/env bash
# Install the last commit as a user would, once as a wheel built from its sdist and once from its
# git URL, with the newest dependencies that it allows. Then use it, away from the checkout.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PIP_CONSTRAINT

install() {
  "$python" -m venv "$work/$1"
  "$work/$1/bin/pip" install --quiet --no-compile "$2"
}

use() (
  mkdir "$work/$1-use" && cd "$work/$1-use"
  export PATH=$work/$1/bin:$PATH
  echo "From the $1, on $(python --version):"
  pip check
  tailgate demo --duration 5s >demo.log 2>&1 || { cat demo.log; exit 1; }
  grep '^Hidden fault' demo.log
  grep -q '<svg' tailgate-demo.html
  python "$repository/scripts/check_install.py"
)

git clone --quiet "$repository" "$work/source"
install builder build
"$work/builder/bin/python" -m build --outdir "$work/dist" "$work/source" >"$work/build.log" 2>&1 ||
  { cat "$work/build.log"; exit 1; }

install wheel "$work"/dist/*.whl
use wheel
install git-url "git+file://$work/source"
use git-url
