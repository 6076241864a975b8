"""A second real Slurm, for one test to break: no accounting, a short memory, and one node on loopback."""

import os
import signal
import socket
import subprocess

from support.site import CLUSTER, until


class MiniCluster:
    def __init__(self, folder, min_job_age):
        folder.mkdir()
        self.folder, self.conf = folder, folder / "slurm.conf"
        # Two ports, below the range that the kernel hands out, for each test worker.
        port = 16800 + 2 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
        self.conf.write_text(f"""
ClusterName=mini
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
SlurmctldPort={port}
SlurmdPort={port + 1}
SlurmUser=root
AuthInfo=socket={CLUSTER}/run/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MessageTimeout=4
MinJobAge={min_job_age}
NodeName=mini NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=mini Default=YES
""")
        self.daemons = []

    def start(self):
        """With no memory of earlier jobs, so ids start again at 1."""
        environment = os.environ | {"SLURM_CONF": str(self.conf)}
        subprocess.run(["rm", "-rf", self.folder / "state", self.folder / "spool"], check=True)
        for command in (["/usr/sbin/slurmctld", "-D", "-c"], ["/usr/sbin/slurmd", "-D", "-c", "-N", "mini"]):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.daemons.append(subprocess.Popen(command, env=environment, cwd=self.folder, **quiet))
        states = ["sinfo", "-h", "-o", "%t"]
        until(lambda: subprocess.run(states, env=environment, capture_output=True).stdout == b"idle\n", "the node")

    def stop(self):
        while self.daemons:
            daemon = self.daemons.pop()
            daemon.kill()
            daemon.wait()

    def forget(self):
        self.stop()
        self.start()

    def freeze(self):
        """The controller takes connections and does not answer, as an overloaded one does."""
        self.daemons[0].send_signal(signal.SIGSTOP)

    def thaw(self):
        self.daemons[0].send_signal(signal.SIGCONT)
