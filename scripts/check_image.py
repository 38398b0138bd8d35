"""Runs inside the image: it has no root, and nowhere to write but the store's folder."""

import os

assert os.getuid() != 0, "the image runs as root"
for folder in ("/", "/opt/tailgate", "/tmp", "/var/tmp"):
    assert not os.access(folder, os.W_OK), f"{folder} can be written"
