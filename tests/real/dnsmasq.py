"""A real DNS server as the system's resolver, for names under .test."""

import signal
import socket
import subprocess
from contextlib import ExitStack

from tests.real.netns import Daemon, require

# A resolver's port is fixed, so the server gets a loopback address of its own.
ADDRESS = "127.0.53.1"


class Dnsmasq:
    """A context manager. Each method returns once the resolver sees its effect."""

    def __init__(self, folder):
        self._folder = folder
        self._hosts = folder / "hosts"
        self._records = {}
        self._edition = 0
        self._daemon = None

    def __enter__(self):
        require("dnsmasq", "mount", "umount")
        resolv_conf = self._folder / "resolv.conf"
        resolv_conf.write_text(f"nameserver {ADDRESS}\noptions timeout:1 attempts:1\n")
        with ExitStack() as stack:
            subprocess.run(["mount", "--bind", resolv_conf, "/etc/resolv.conf"], check=True)
            stack.callback(subprocess.run, ["umount", "/etc/resolv.conf"], check=True)
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self):
        self._write_hosts()
        command = [
            *("dnsmasq", "--keep-in-foreground", "--conf-file=/dev/null", "--pid-file="),
            *("--no-resolv", "--no-hosts", f"--addn-hosts={self._hosts}", "--local=/test/"),
            *(f"--listen-address={ADDRESS}", "--bind-interfaces", "--user=root"),
            "--log-facility=-",
        ]
        self._daemon = Daemon(command, self._folder / "dnsmasq.log")
        self._daemon.wait_until(self._is_current)

    def stop(self):
        if self._daemon:
            self._daemon.kill()
            self._daemon = None

    def set(self, name, *addresses):
        """With no addresses, the name doesn't exist. Works while stopped, too."""
        self._records[name] = addresses
        if self._daemon:
            self._write_hosts()
            self._daemon.process.send_signal(signal.SIGHUP)
            self._daemon.wait_until(self._is_current)

    def _write_hosts(self):
        self._edition += 1
        records = {**self._records, f"edition-{self._edition}.test": [ADDRESS]}
        lines = [f"{address} {name}\n" for name, found in records.items() for address in found]
        self._hosts.write_text("".join(lines))

    def _is_current(self):
        try:
            return bool(socket.gethostbyname(f"edition-{self._edition}.test"))
        except socket.gaierror:
            return False
