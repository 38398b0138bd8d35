"""A disk that can fill: a tmpfs, which only the soak's own mount namespace sees."""

import contextlib
import errno
import shutil
import subprocess

_SPARE_BYTES = 16 << 20


class Disk:
    def __init__(self, folder):
        self.folder = folder

    def __enter__(self):
        self.folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=50%", "soak", self.folder], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    def resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)

    def fill(self):
        """Shrinks it first, so that little has to be written."""
        self.resize(shutil.disk_usage(self.folder).used + _SPARE_BYTES)
        with (self.folder / "ballast").open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self):
        self.resize("50%")
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "ballast").unlink()
