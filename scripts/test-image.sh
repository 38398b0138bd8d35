#!/usr/bin/env bash
# Build the image with Docker, or else buildah, and run check_image.py and check_install.py in it,
# with nowhere to write but the store's folder. BASE replaces the base image.
set -euo pipefail
cd "$(dirname "$0")/.."

image=localhost/tailgate:test
build=(--tag "$image" ${BASE:+--build-arg "BASE=$BASE"} .)
check=(python3 -c "$(cat scripts/check_image.py scripts/check_install.py)")

if docker info >/dev/null 2>&1; then
  docker build "${build[@]}"
  docker run --rm --read-only --network none --cap-drop ALL --entrypoint "" "$image" "${check[@]}"
elif command -v buildah >/dev/null; then
  buildah build --isolation chroot "${build[@]}"
  container=$(buildah from --pull-never "$image")
  empty=$(mktemp -d)
  trap 'buildah rm "$container" >/dev/null; rmdir "$empty"' EXIT
  # buildah has no --read-only, so the folders that anyone may write are covered.
  buildah run --isolation chroot --volume "$empty:/tmp:ro" --volume "$empty:/var/tmp:ro" \
    "$container" -- "${check[@]}"
else
  echo "The image needs a running Docker engine, or buildah." >&2
  exit 1
fi
