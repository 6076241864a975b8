"""`submit` and `ps` from the laptop, against the same on the login node. It runs as root, to be both users."""

import shutil
import sys
import tempfile
from pathlib import Path

from support.laptop import Laptop
from support.site import CLUSTER, SLURM_CONF, Site
from timing import ROUNDS, report

# Timed from inside, so that entering the laptop's namespace is not counted.
TIMED = 'start=$EPOCHREALTIME; "$@" >/dev/null 2>&1 || exit; echo "$start $EPOCHREALTIME"'
FILES = {"exp.yaml": "run: python3 train.py", **{f"{name}.py": "pass" for name in ("train", "model", "data", "util")}}
MOST_SESSIONS = {"submit": 3, "ps": 1}


def milliseconds(site, *command):
    start, end = site.call("bash", "-c", TIMED, "_", "hpckit", *command).stdout.split()
    return (float(end) - float(start)) * 1000


def measure(laptop, *command):
    times, sessions = {"the login node": [], "the laptop": []}, set()
    for number in range(ROUNDS + 1):
        before = laptop.sessions()
        for samples, site in zip(times.values(), (laptop.far, laptop), strict=True):
            site.write({"train.py": f"print({number})"})
            samples.append(milliseconds(site, *command))
        sessions.add(laptop.sessions() - before)
    print(f"`{command[0]}` opened at most {max(sessions)} SSH session(s), over {laptop.logins() - 1} login.\n")
    if max(sessions) > MOST_SESSIONS[command[0]]:
        sys.exit("that is over the target")
    return {name: samples[1:] for name, samples in times.items()}


def main():
    (root := Path(tempfile.mkdtemp(dir=CLUSTER / "data"))).chmod(0o755)
    laptop = Laptop(far := Site(root, "researcher", SLURM_CONF))
    try:
        for site in (far, laptop):
            site.write(FILES)
            site.commit()
        laptop.hpckit("cluster", "add", "-y", "lab", "login")
        report("`hpckit submit` from", measure(laptop, "submit", "--hold"), "the laptop", "the login node", 3)
        report("`hpckit ps` from", measure(laptop, "ps"), "the laptop", "the login node", float("inf"))
    finally:
        laptop.close()
        far.close()
        shutil.rmtree(root)


if __name__ == "__main__":
    main()
