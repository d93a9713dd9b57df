"""Two hosts on this machine: namespaces with a name and a TMPDIR of their own, and one link.

The namespaces have no names and no way out. Each ends with the process that holds it.
"""

import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

LINK = "between0"
HOSTS = {"host-a": "192.0.2.1", "host-b": "192.0.2.2"}  # Reserved for documentation.
_PORT = 29500  # Nothing else runs in the namespaces.
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_JOB_TIMEOUT_SEC = 900


class TwoHosts:
    def __init__(self, folder, cleanup):
        self._folder, self._holders = folder, []
        (folder / "tmp").mkdir()
        names = {"localhost": "127.0.0.1", **HOSTS}
        # torch looks up the name of each client, by its address in this form.
        names |= {f"{name}-client": f"::ffff:{it}" for name, it in names.items()}
        (folder / "hosts").write_text("".join(f"{it} {name}\n" for name, it in names.items()))
        for _ in HOSTS:
            hold = "unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = cleanup.enter_context(subprocess.Popen(hold, **pipes))
            assert holder.stdout.readline(), "making namespaces needs root"
            self._holders.append(holder.pid)
        far_end = "peer", "name", LINK, "netns", self._holders[1]
        self._run(0, "ip", "link", "add", "name", LINK, "type", "veth", *far_end)
        for host, (name, address) in enumerate(HOSTS.items()):
            (folder / name).write_text(f"{uuid.uuid4()}\n")
            self._run(host, "hostname", name)
            self._run(host, "mount", "--bind", folder / "hosts", "/etc/hosts")
            self._run(host, "mount", "--bind", folder / name, _BOOT_ID)
            self._run(host, "mount", "-t", "tmpfs", "tmpfs", folder / "tmp")
            self._run(host, "ip", "address", "add", f"{address}/24", "dev", LINK)
            for interface in ("lo", LINK):
                self._run(host, "ip", "link", "set", interface, "up")

    def torchrun(self, ranks_per_host, *program, status=0):
        """The first host's standard output. Both launchers must end with `status`."""
        environment = {**os.environ, "TMPDIR": str(self._folder / "tmp"), "COLUMNS": "200"}
        environment.pop("GLOO_SOCKET_IFNAME", None)
        start = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        start += [f"--nproc-per-node={ranks_per_host}", "--master-addr=host-a"]
        with contextlib.ExitStack() as cleanup:
            jobs = []
            for host in range(2):
                command = self._on(host, *start, f"--master-port={_PORT}", f"--node-rank={host}")
                output = None if host else subprocess.PIPE
                job = subprocess.Popen(
                    [*command, *map(str, program)], env=environment, stdout=output, text=True
                )
                jobs.append(cleanup.enter_context(job))
                cleanup.callback(job.terminate)  # Unlike a kill, this stops its ranks.
            printed, _ = jobs[0].communicate(timeout=_JOB_TIMEOUT_SEC)
            assert [job.wait(_JOB_TIMEOUT_SEC) for job in jobs] == [status] * 2, printed
        return printed

    def _on(self, host, *command):
        enter = "nsenter", f"--target={self._holders[host]}", "--net", "--uts", "--mount"
        return [*enter, f"--wd={Path.cwd()}", *map(str, command)]

    def _run(self, host, *command):
        subprocess.run(self._on(host, *command), check=True)


def bytes_on_the_link():
    """Both ways, with every header, as the kernel has counted them. For a rank on either host."""
    lines = Path("/proc/net/dev").read_text().replace(":", " ").splitlines()
    (fields,) = (it for it in map(str.split, lines) if it[0] == LINK)
    return int(fields[1]) + int(fields[9])


def set_link(state):
    """Set it "up" or "down". For a rank on either host."""
    subprocess.run(["ip", "link", "set", LINK, state], check=True)
