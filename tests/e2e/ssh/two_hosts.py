"""Two hosts on a link of their own, each in a network namespace, with sshd on the second."""

import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

from rank_processes import is_running

NEAR, FAR = "10.77.0.1", "10.77.0.2"
ACCOUNT, PORT = 1000, 2222  # sshd needs no privileges to admit the user that it runs as


def make_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class TwoHosts(ExitStack):
    """`far` names the second host to the first one's ssh, and `stranger` does with a wrong key."""

    def __init__(self, folder, sshd_root):
        super().__init__()
        self.folder, self.sshd_root = folder, sshd_root

    def hold(self, *command):
        """The command prefix that enters the namespaces which `command` makes, and their holder."""
        holder = self.enter_context(
            subprocess.Popen(
                [*command, "sh", "-c", "echo made; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert holder.stdout.readline() == b"made\n"
        entry = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--mount"]
        return [*entry, "--preserve-credentials", f"--wd={self.folder}"], holder.pid

    def start(self):
        self.near, _ = self.hold("unshare", "--map-root-user", "--net", "--mount")
        self.far, self.far_pid = self.hold(*self.near, "unshare", "--net", "--mount")
        self.add_link("wire", NEAR, FAR)
        self.start_sshd()
        self.configure_ssh()

    def add_link(self, name, near_address, far_address):
        self.run(self.near, f"ip link add {name} type veth peer name {name} netns {self.far_pid}")
        for host, address in ((self.near, near_address), (self.far, far_address)):
            self.run(host, f"ip address add {address}/24 dev {name}")
            self.run(host, f"ip link set lo up && ip link set {name} up")

    def run(self, host, script):
        subprocess.run([*host, "sh", "-c", script], check=True)

    def start_sshd(self):
        folder = self.folder
        (folder / "known_hosts").write_text(f"{FAR} {make_key(folder / 'host_key')}")
        (folder / "authorized_keys").write_text(make_key(folder / "key"))
        (folder / "passwd").write_text(f"tester:*:{ACCOUNT}:{ACCOUNT}::{folder}:/bin/sh\n")
        self.run(self.far, "mount --bind passwd /etc/passwd")
        settings = {
            "ListenAddress": f"{FAR}:{PORT}",
            "HostKey": folder / "host_key",
            "AuthorizedKeysFile": folder / "authorized_keys",
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",  # a temporary folder lies in one that all may write to
            "PidFile": "none",
        }
        (folder / "sshd_config").write_text("".join(f'{k} "{v}"\n' for k, v in settings.items()))
        libraries = next(self.sshd_root.rglob("libwrap.so.0")).parent
        sshd = self.enter_context(
            subprocess.Popen(
                [*self.far, "unshare", f"--map-user={ACCOUNT}", f"--map-group={ACCOUNT}"]
                + [self.sshd_root / "usr/sbin/sshd", "-De", "-f", folder / "sshd_config"],
                env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        self.callback(sshd.terminate)
        first = sshd.stderr.readline()
        assert "listening" in first, first

    def configure_ssh(self):
        """The real ssh, with no settings or keys but these."""
        folder = self.folder
        make_key(folder / "wrong_key")
        (folder / "ssh_config").write_text(
            f'Host far\nIdentityFile "{folder}/key"\n'
            f'Host stranger\nIdentityFile "{folder}/wrong_key"\n'
            f"Host *\nHostName {FAR}\nPort {PORT}\nUser tester\n"
            "IdentitiesOnly yes\nIdentityAgent none\n"
            f'UserKnownHostsFile "{folder}/known_hosts"\n'
        )
        (folder / "bin").mkdir()
        path, config = shlex.quote(os.environ["PATH"]), shlex.quote(f"{folder}/ssh_config")
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nPATH={path} exec ssh -F {config} "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        self.path = f"{folder}/bin:{os.environ['PATH']}"

    def far_workers(self):
        """The processes of `rorqual worker` on the second host."""
        namespace = Path(f"/proc/{self.far_pid}/ns/net").readlink()
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            try:
                is_far = (process / "ns/net").readlink() == namespace
                if is_far and b"\0worker\0" in (process / "cmdline").read_bytes():
                    found.append(int(process.name))
            except OSError:  # it has ended, or is another user's
                continue
        return list(filter(is_running, found))
