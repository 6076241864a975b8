"""`hpckit.submit` and `hpckit.Executor`, from a user's own program."""

import textwrap


def program(site, text, **options):
    site.write({"launch.py": "import hpckit\n" + textwrap.dedent(text)})
    return site.call("python", "launch.py", **options).stdout


def test_a_run_can_be_waited_for_read_and_cancelled(site):
    site.write({"exp.yaml": 'run: echo "step:1 loss:$lr $word"\nvars: {lr: 1, word: x}'})
    program(
        site,
        """
        import pytest
        run = hpckit.submit("exp.yaml", vars={"lr": 0.5}, name="a")
        assert (run.id, run.wait(), run.logs()) == ("a-1", "COMPLETED", "step:1 loss:0.5 x\\n")
        assert run.metrics() == {"loss": [(1, 0.5)]}
        sweep = hpckit.submit("exp.yaml", sweep={"word": ['a,"b"', "0..1"], "lr": range(2, 3)}, after=run)
        assert sweep.wait() == "COMPLETED"
        assert [trial.logs().split()[1:] for trial in sweep.trials()] == [["loss:2", 'a,"b"'], ["loss:2", "0..1"]]
        slow = hpckit.submit(command=["sleep", "99"])
        with pytest.raises(TimeoutError):
            slow.wait(timeout=0.5)
        slow.cancel()
        assert slow.wait() == "CANCELLED"
        with pytest.raises(hpckit.InputError, match="not an amount of memory"):
            hpckit.submit("exp.yaml", mem="lots")
        """,
    )


def test_a_locale_that_is_not_utf8(local):
    local.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    local.write({"größe/exp.yaml": "name: maß\nrun: cat 漢", "größe/漢": "text\n"})
    printed = program(
        local,
        """
        import os, pytest, sys
        os.chdir(os.fsdecode("größe".encode()))
        typed = os.fsdecode("é".encode())  # as in sys.argv
        for run in hpckit.submit("exp.yaml"), hpckit.submit(command=["echo", typed, "漢"], name=typed):
            assert run.wait() == "COMPLETED"
            sys.stdout.buffer.write(os.fsencode(run.id) + b" " + run.logs().encode())
        with pytest.raises(hpckit.InputError, match="not an amount of memory"):
            hpckit.submit("exp.yaml", mem="lots")
        """,
    )
    assert printed == "maß-1 text\né-1 é 漢\n"


def test_the_programs_own_signal_handler_is_called_and_the_job_is_queued(slurm):
    slurm.wrap("sbatch", '[[ $* == *--test-only* ]] || kill -TERM "$(<~/pid)"; exec "$real" "$@"')
    program(
        slurm,
        """
        import os, pathlib, signal
        (pathlib.Path.home() / "pid").write_text(str(os.getpid()))
        received = []
        signal.signal(signal.SIGTERM, lambda number, frame: received.append(number))
        assert hpckit.submit(command=["true"], hold=True).state == "PENDING"
        assert received == [signal.SIGTERM]
        """,
    )


def test_threads_can_submit_and_leave_the_process_as_it_was(local):
    local.write({"exp.yaml": "run: echo $n\nvars: {n: 0}"})
    printed = program(
        local,
        """
        import os, psutil, sys
        from concurrent.futures import ThreadPoolExecutor

        def log_of(n):
            run = hpckit.submit("exp.yaml", vars={"n": n})
            run.wait()
            return run.logs()

        def state():
            return os.getcwd(), dict(os.environ), psutil.Process().num_fds(), psutil.Process().children()

        reader, writer = os.pipe()  # nobody reads the progress
        os.close(reader)
        sys.stderr = open(writer, "w", buffering=1)
        before = state()
        try:
            with ThreadPoolExecutor() as pool:
                logs = list(pool.map(log_of, range(3)))
        finally:
            sys.stderr = sys.__stderr__
        assert logs == ["0\\n", "1\\n", "2\\n"]
        assert state() == before
        """,
    )
    assert not printed


def test_a_simple_slurm_object_keeps_its_quoting(slurm):
    said = program(
        slurm,
        r"""
        import datetime, simple_slurm
        job = simple_slurm.Slurm(job_name='a "b" #c', time=datetime.timedelta(minutes=5), comment="$(touch hit)")
        job.add_cmd("cat <<'EOF'\n`hostname` \\\\ $HOME\nEOF")
        run = hpckit.submit(job, 'echo "$SLURM_JOB_NAME" $(hostname)')
        run.wait()
        print(run.logs(), end="")
        """,
    )
    assert said == '`hostname` \\\\ $HOME\na "b" #c cpu-001\n'
    assert [path.name for path in slurm.project.iterdir() if path.suffix != ".out"] == ["launch.py"]


def test_functions_run_on_frozen_code(site):
    site.write({"exp.yaml": "name: calls\nenv: {WHO: me}", "helper.py": "def power(a, b): return a**b"})
    program(
        site,
        """
        import os, pathlib, pytest, submitit, helper
        executor = hpckit.Executor("exp.yaml", timeout_min=5, name=None, tasks_per_node=1)
        assert isinstance(executor, submitit.Executor)
        one = executor.submit(lambda end: os.environ["WHO"] + end + str(submitit.JobEnvironment().global_rank), end="!")
        many = executor.map_array(helper.power, [2, 3, 0], [3, 2, -1])
        assert "/runs/calls-3/work/" in executor.submit(lambda: helper.__file__).result()
        assert many[1].submission().args == (3, 2)
        assert (one.result(), many[0].result(), many[1].result()) == ("me!0", 8, 9)
        with pytest.raises(submitit.core.utils.FailedJobError, match="ZeroDivisionError"):
            many[2].result()
        assert (many[2].job_id, many[0].exception()) == ("calls-2.2", None)
        slow = executor.submit(__import__("time").sleep, 99)
        slow.cancel()
        assert slow.done(force_check=True) and slow.state == "CANCELLED"
        """,
    )
    assert [run["id"] for run in site.json("ps")] == ["calls-1", "calls-2", "calls-3", "calls-4"]


def test_each_call_and_rank_has_its_own_job_environment(local):
    local.write({"exp.yaml": "name: calls", "ranks.yaml": "name: ranks\nlauncher: torchrun\nprocs: 2"})
    program(
        local,
        """
        import submitit
        def who(_):
            own = submitit.JobEnvironment()
            return own.job_id, own.array_job_id, own.array_task_id, own.global_rank, own.local_rank, own.num_tasks
        ranks, calls = hpckit.Executor("ranks.yaml").submit(who, 0), hpckit.Executor().map_array(who, [0, 1])
        for number, job in enumerate(calls):
            assert job.result() == (job.job_id, "calls-1", str(number), 0, 0, 1)
        assert ranks.results() == [("ranks-1", None, None, rank, rank, 2) for rank in (0, 1)]
        """,
    )


def test_a_checkpointable_goes_on_after_the_warning(site):
    site.write({"exp.yaml": "mem: 1G"})
    program(
        site,
        """
        import os, pathlib, time, submitit
        class Counter(submitit.helpers.Checkpointable):
            starts = 0
            def __call__(self, unit):
                self.starts += 1
                if self.starts == 1:
                    pathlib.Path(os.environ["HPCKIT_STOP_FILE"]).touch()
                    time.sleep(99)
                return self.starts * unit
        executor = hpckit.Executor()
        jobs = [executor.submit(Counter(), 1), *executor.map_array(Counter(), [10, 100])]
        assert [job.result() for job in jobs] == [2, 20, 200]
        """,
    )


def test_an_env_without_submitit_is_refused(local):
    local.sh("python3 -m venv --without-pip ~/bare")
    local.write({"exp.yaml": "venv: ~/bare"})
    check = "import pytest\nwith pytest.raises(hpckit.InputError, match='cannot import submitit'):\n"
    program(local, check + "  hpckit.Executor().submit(int)")
    assert local.json("ps") == []


def test_submitits_own_executor_takes_slurms_parameters_and_starts_tasks(slurm):
    program(
        slurm,
        """
        import os, subprocess, pytest, submitit

        def task():
            where = submitit.helpers.TorchDistributedEnvironment().export()
            print("I am", where.rank)
            return where.rank, where.world_size, where.master_addr, os.environ["WORD"]

        assert submitit.AutoExecutor("logs").cluster == "slurm"
        executor = submitit.AutoExecutor("logs/%j", cluster="hpckit", slurm_max_num_timeout=2)
        executor.update_parameters(nodes=2, tasks_per_node=2, cpus_per_task=3, gpus_per_node=1, timeout_min=9)
        executor.update_parameters(slurm_partition="a800", slurm_setup=["export WORD=a"], slurm_mem=900)
        executor.update_parameters(slurm_additional_parameters={"nice": 5})
        job = executor.submit(task)
        assert job.results() == [(rank, 4, "gpu-001", "a") for rank in range(4)]
        hpckit.Run(job.job_id).wait()
        assert (job.task(2).stdout(), job.stdout().count("I am")) == ("I am 2\\n", 4)
        told = subprocess.check_output(["scontrol", "show", "job", job.get_info()["JobID"]], text=True)
        assert all(word in told for word in ("NumCPUs=12", "Nice=5", "TimeLimit=00:09:00", "MinMemoryNode=900M"))
        assert str(job.paths.stdout) in open("logs/hpckit-logs.txt").read()
        later = submitit.AutoExecutor("logs", cluster="hpckit")
        later.update_parameters(slurm_dependency=f"afterok:{job.job_id}")
        assert later.submit((later.folder / "model.pkl").write_text, "abc").result() == 3
        with pytest.raises(hpckit.InputError, match="Use tasks_per_node"):
            executor.update_parameters(slurm_additional_parameters={"ntasks": 2})
        with pytest.raises(hpckit.InputError, match="slurm_srun_args"):
            executor.update_parameters(slurm_srun_args=["--cpu-bind=none"])
        """,
    )
