"""Logs of failures that need a GPU or a network. The lines follow those programs' messages, and are model-written."""

import pytest

from hpckit.explain.failure import find_failure


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 1, in <module>', "    step()", error]
    return "".join(f"{prefix}{line}\n" for line in lines)


def chain(*errors):
    return "\nDuring handling of the above exception, another exception occurred:\n\n".join(map(traceback, errors))


NCCL = "[rank0]:[E ProcessGroupNCCL.cpp:563] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(...)\n"
LAUNCHER = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (traceback("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"), "cuda_out_of_memory"),
        (traceback("jaxlib.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory"), "cuda_out_of_memory"),
        (traceback("numpy._core._exceptions._ArrayMemoryError: Unable to allocate"), "out_of_memory"),
        (traceback("OSError: [Errno 122] Disk quota exceeded"), "disk_full"),
        (chain("socket.gaierror: [Errno -3] Temporary failure in name resolution", "OSError: no model"), "offline"),
        (
            traceback("ImportError: libcudart.so.12: cannot open shared object file: No such file or directory"),
            "library_not_found",
        ),
        (traceback("ClientError: 429 RESOURCE_EXHAUSTED"), None),
        (chain("ModuleNotFoundError: No module named 'apex'", "NameError: name 'x' is not defined"), None),
        (traceback("ModuleNotFoundError: No module named 'apex'") + "loss 1\n" * 50, None),
        (traceback("ValueError: handled") + "loss 1\n" * 50 + NCCL, "nccl_timeout"),
        (traceback("OSError: No space left on device") + "wandb: syncing\n" * 50, "disk_full"),
        (
            traceback("RuntimeError: CUDA out of memory") + "Exception ignored in: <f>\n" + traceback("KeyError: 1"),
            "cuda_out_of_memory",
        ),
        (NCCL + LAUNCHER, "nccl_timeout"),
        (traceback("torch.OutOfMemoryError: CUDA out of memory", "[rank3]: ") + NCCL + LAUNCHER, "cuda_out_of_memory"),
        ("CUDA out of memory, retrying with a smaller batch\n" + traceback("KeyError: 'x'"), None),
        (traceback("KeyError: 'x'").replace("step()", "log('No space left on device')"), None),
        ("CUDA out of memory, retrying\n" + "loss 1\n" * 50, None),
    ],
    ids=range(17),
)
def test_the_cause(log, cause):
    assert find_failure(log, 1).cause == cause


@pytest.mark.parametrize("prefix", ["[rank{}]: ", " {}: ", "[default{}]:"])
def test_the_last_traceback_of_the_first_rank_that_failed(prefix):
    first, second = (
        traceback(e, prefix.format(r)).splitlines(True) for r, e in ((1, "ValueError: bad"), (0, "KeyError: 2"))
    )
    log = traceback("OSError: handled", prefix.format(1)) + "".join(a + b for a, b in zip(first, second, strict=True))
    log += traceback("RuntimeError: [gloo/pair.cc:1] Connection closed by peer", prefix.format(2)) + LAUNCHER
    failure = find_failure(log, 1)
    assert (failure.rank, failure.error, len(failure.lines)) == ("1", "ValueError: bad", 3)
    named = find_failure(log + "Root Cause (first observed failure):\n[0]:\n  rank      : 0 (local_rank: 0)\n", 1)
    assert named.error == "KeyError: 2"


@pytest.mark.parametrize(
    "start", ["slurmstepd: ", "[2026-03-01T10:00:00.123] ", " 0: [Mar 01 10:00:00.123 7 slurmstepd] "]
)
def test_slurms_own_lines_are_no_sign_that_the_program_went_on(start):
    prefix = " 0: " if start.startswith(" ") else ""
    log = traceback("KeyError: 'x'", prefix) + f"{start}error: *** STEP 1.0 ON a CANCELLED AT 10:00:00 ***\n" * 40
    assert find_failure(log, 143).error == "KeyError: 'x'"


def test_progress_bars_and_escapes_stay_out():
    failure = find_failure("10%\r20%" + traceback("\x1b[1;35mValueError\x1b[0m: \x1b]0;title\x07bad\x00"), 1)
    assert failure.error == "ValueError: bad"


FOOTER = """
E1231 10:00:00.000 7 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: {0}) local_rank: 1
{1}============
Root Cause (first observed failure):
[0]:
  host      : gpu-002.cluster
  rank      : 3 (local_rank: 1)
  exitcode  : {0} (pid: 12)
"""
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be reported later."
WORKER = "RuntimeError: DataLoader worker (pid 5) exited unexpectedly"
BUS = "RuntimeError: DataLoader worker (pid 5) is killed by signal: Bus error. They may be out of shared memory."
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: x.cpp:1, internal error\nLast error:\n"


@pytest.mark.parametrize(
    ("log", "cause", "fault"),
    [
        (traceback(ECC), "node_fault", "node"),
        (traceback(ECC, "[rank1]: ") + NCCL + LAUNCHER, "node_fault", "node"),
        ("Unable to determine the device handle for GPU0: Unknown Error\n", "node_fault", "node"),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.\n", "node_fault", "node"),
        (traceback(ECC) + "loss 1\n" * 50 + traceback("KeyError: 1"), None, "program"),
        (traceback("RuntimeError: CUDA error: device-side assert triggered"), None, "program"),
        (traceback("RuntimeError: CUDA error: an illegal memory access was encountered"), None, "unclear"),
        ("Initializing NCCL with timeout 1800s\nSegmentation fault\n", None, "unclear"),
        ("a.py:1: UserWarning: CUDA initialization: CUDA unknown error\nt.py: error: no option -x\n", None, "unclear"),
        ("CUDA out of memory, trying 32\nstep 2 loss 1\n", None, "unclear"),
        (
            "[W socket.cpp:1] [c10d] The address of (gpu1, 29500) is unknown: Name or service not known\n",
            None,
            "unclear",
        ),
        (chain(BUS, WORKER), "shared_memory", "program"),
        (
            traceback(NCCL_ERROR + "Bootstrap : no socket interface found") + FOOTER.format(1, LAUNCHER),
            "network",
            "program",
        ),
        ("a:1:2 [0] NCCL WARN NET/IB : Got completion with error 12\n" + traceback(NCCL_ERROR), "network", "unclear"),
        (traceback("RuntimeError: No CUDA GPUs are available"), "no_gpu", "unclear"),
        (traceback("RuntimeError: CUDA error: no kernel image is available for execution"), "wrong_build", "program"),
        (
            traceback("FileNotFoundError: [Errno 2] No such file or directory: '/h/.triton/k.tmp' -> '/h/.triton/k'"),
            "shared_cache",
            "program",
        ),
        ("error: Failed to read `uv.lock`\n  cause: No such file or directory (os error 2)\n", None, "unclear"),
        (traceback("ValueError: Can't find a valid checkpoint at out/checkpoint-30"), "damaged_checkpoint", "program"),
        (traceback("RuntimeError: Caught an error:\n  OSError: No space left on device"), "disk_full", "unclear"),
        (
            "╭─── Traceback (most recent call last) ───╮\n│ t.py:1 │\n╰───╯\nOutOfMemoryError: CUDA out of memory\n",
            "cuda_out_of_memory",
            "program",
        ),
        (
            traceback("ModuleNotFoundError: No module named 'a'", "2026-01-01 10:00:00 ERROR "),
            "module_not_found",
            "program",
        ),
        ("terminate called after throwing an instance of 'std::bad_alloc'\n", "out_of_memory", "program"),
    ],
    ids=range(23),
)
def test_the_first_cause_and_whose_fault_it_is(log, cause, fault):
    failure = find_failure(log, 1)
    assert (failure.cause, failure.fault.value) == (cause, fault)


@pytest.mark.parametrize("number", [9, 11])
def test_a_footer_gives_the_signal_and_the_rank(number):
    failure = find_failure("step 1\n" + FOOTER.format(-number, LAUNCHER), 1)
    assert (failure.signal, failure.rank, failure.host, failure.error) == (number, "3", "gpu-002.cluster", None)


def test_an_error_is_fatal_only_if_nothing_came_after_it():
    assert find_failure("step 1\n" + traceback("KeyError: 1"), None).is_fatal_error
    assert find_failure(traceback("RuntimeError: two\nlines", "[rank1]:") + "[rank0]:step 2\n", None).is_fatal_error
    assert not find_failure(traceback("KeyError: 1") + "step 2\n", None).is_fatal_error
