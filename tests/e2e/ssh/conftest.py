"""The hosts that these tests share out a model among. `make test-ranks` unpacks their sshd."""

import shlex
import subprocess

import pytest

from rank_processes import require_gloo
from two_hosts import TwoHosts


@pytest.fixture
def hosts(rorqual, tmp_path):
    require_gloo(rorqual)
    trial = subprocess.run(["unshare", "--map-root-user", "--net", "true"], capture_output=True)
    if trial.returncode:
        pytest.skip(f"this machine allows no network namespaces: {trial.stderr.decode()}")
    with TwoHosts(tmp_path, rorqual.path.parent / "sshd") as two:
        two.start()
        yield two


@pytest.fixture
def near(rorqual, hosts, tmp_path):
    """The program, on the first host."""
    script = tmp_path / "rorqual"
    command = ["env", f"PATH={hosts.path}", *hosts.near, str(rorqual.path)]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    script.chmod(0o755)
    return type(rorqual)(script)
