"""The errors that hpckit knows, and whose fault each one is. The first row that fits an error is used."""

import re
from enum import Enum
from typing import NamedTuple

from hpckit.explain.causes import Cause


class Fault(Enum):
    PROGRAM = "program"  # or its settings. It would happen again on any node.
    NODE = "node"
    UNCLEAR = "unclear"


class Signature(NamedTuple):
    """A pattern may capture the name of what the error is about. The texts have it as {name}.

    `problem` is the rest of a sentence that starts with "The job failed:". In `advice`, {submit} and {rerun} are
    commands. {install}, {choose} and {download} are the fixes that suit the run's environment.
    """

    cause: Cause
    fault: Fault
    pattern: str
    problem: str
    advice: str = ""
    is_wrapped: bool = False  # Libraries catch this error, and raise their own in its place.


_BUGS = "Name|Type|Key|Index|Attribute|Value|Assertion|Syntax|Indentation|ZeroDivision|UnboundLocal|NotImplemented"

SIGNATURES = (
    Signature(
        Cause.NODE_FAULT,
        Fault.NODE,
        r"uncorrectable (?:ECC|NVLink) error|cudaErrorECCUncorrectable|Unable to determine the device handle"
        r"|GPU (?:is lost|has fallen off the bus)|Xid\b.*\b(?:48|64|74|79|94|95),|CUDA unknown error"
        r"|cuInit.*(?:\b999\b|CUDA_ERROR_UNKNOWN)",
        "a GPU of {node} is faulty. Your program did not cause this, so please tell your cluster's administrators.",
        "{avoid}",
        is_wrapped=True,
    ),
    Signature(
        Cause.CUDA_OUT_OF_MEMORY,
        Fault.PROGRAM,
        r"(?:CUDA|HIP)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of mem"
        r"|OOM when allocating tensor|Cuda failure.*out of memory|Out of GPU memory",
        "the GPU ran out of memory.",
        "use a smaller batch size or a larger GPU, then: {submit}",
        is_wrapped=True,
    ),
    Signature(
        Cause.SHARED_MEMORY,
        Fault.PROGRAM,
        r"[Bb]us error.*shared memory|insufficient shared memory|unable to write to file </torch_"
        r"|(?:unable to allocate|while creating) shared memory",
        "its processes ran out of shared memory, which counts towards the job's memory.",
        "use fewer data loader workers, or raise `mem`, then: {submit}",
        is_wrapped=True,
    ),
    Signature(
        Cause.OUT_OF_MEMORY,
        Fault.PROGRAM,
        r"(?m)^(?:[\w.]*MemoryError)\b|DefaultCPUAllocator: can't allocate|Cannot allocate memory|std::bad_alloc",
        "it ran out of memory.",
    ),
    Signature(
        Cause.DISK_FULL,
        Fault.UNCLEAR,
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing",
        "a disk or a quota is full.",
        "free some space, then: {rerun}",
        is_wrapped=True,
    ),
    Signature(
        Cause.NO_GPU,
        Fault.UNCLEAR,
        r"No CUDA GPUs are available|Found no NVIDIA driver|no CUDA-capable device is detected|no GPUs found"
        r"|No supported gpu backend found",
        "it found no GPU.",
    ),
    Signature(
        Cause.WRONG_BUILD,
        Fault.PROGRAM,
        r"no kernel image is available",
        "its torch, or one of its compiled packages, was not built for this type of GPU.",
        "install a build that supports this GPU, or ask for another type with --gpu TYPE:N, then: {submit}",
    ),
    Signature(
        Cause.WRONG_BUILD,
        Fault.PROGRAM,
        r"NVIDIA driver on your system is too old|CUDA driver version is insufficient",
        "its packages were built for a newer CUDA than the node's driver supports.",
        "set `site.cuda` to the version that nvidia-smi shows on that node, or install older builds, then: {submit}",
    ),
    Signature(
        Cause.WRONG_BUILD,
        Fault.PROGRAM,
        r"Torch not compiled with CUDA enabled",
        "its torch was built only for CPUs.",
        "install the CUDA build of torch, then: {submit}",
    ),
    Signature(
        Cause.NETWORK,
        Fault.PROGRAM,
        r"Bootstrap : no socket interface found",
        "NCCL found no network interface to use: `Bootstrap : no socket interface found`.",
        "set NCCL_SOCKET_IFNAME to one that `ip link` shows on a compute node, then: {submit}",
        is_wrapped=True,
    ),
    Signature(
        Cause.NETWORK,
        Fault.UNCLEAR,
        r"NET/IB ?: Got completion.*(?:error 12|status=12)",
        "NCCL lost its InfiniBand connection to another rank. The network or that rank's node may be at fault.",
        "{rerun}",
        is_wrapped=True,
    ),
    Signature(
        Cause.OFFLINE,
        Fault.PROGRAM,
        r"name resolution|Name or service not known|Network is unreachable|Could not resolve host"
        r"|unable to resolve host|couldn't connect to '?https?:|failed to lookup address"
        r"|OfflineModeIsEnabled|LocalEntryNotFoundError|ConnectTimeout|urlopen error timed out",
        "it tried to download something, but the node could not reach the internet.",
        "{download}, then: {submit}",
        is_wrapped=True,
    ),
    Signature(
        Cause.DAMAGED_CHECKPOINT,
        Fault.PROGRAM,
        r"Can't find a valid checkpoint at (\S+)|PytorchStreamReader failed reading|pickle data was truncated"
        r"|Error while deserializing header|No such file or directory: '(\S*checkpoint-[0-9]+)/trainer_state",
        "it cannot read the checkpoint {name}. An earlier attempt may have been ended while it wrote that.",
        "move that checkpoint out of {workdir}, then: {resume}",
    ),
    Signature(
        Cause.SHARED_CACHE,
        Fault.PROGRAM,
        r"(?:No such file or directory|Stale file handle|Directory not empty)"
        r".*(\.triton|torchinductor|torch_extensions)",
        "its processes got in each other's way in {name}, a cache of compiled code that the nodes share.",
        "give each node its own cache, with `env: {{TRITON_CACHE_DIR: /tmp/triton-$SLURM_JOB_ID, "
        "TORCHINDUCTOR_CACHE_DIR: /tmp/inductor-$SLURM_JOB_ID}}`, then: {submit}",
    ),
    Signature(
        Cause.LIBRARY_NOT_FOUND,
        Fault.PROGRAM,
        r"(?<!\S)([^\s:]{1,200}): cannot open shared object file",
        "the library {name} was not found.",
        "{choose}, then: {submit}",
    ),
    Signature(
        Cause.MODULE_NOT_FOUND,
        Fault.PROGRAM,
        r"No module named '?([\w.]+)",
        "its Python environment has no module {name}.",
        "{install}, then: {submit}",
    ),
    Signature(
        Cause.ENVIRONMENT_MODULE_NOT_FOUND,
        Fault.PROGRAM,
        r'module\(s\) are unknown: "([^"]+)|locate a modulefile for \'([^\']+)',
        "there is no environment module {name}.",
    ),
    Signature(
        Cause.ENVIRONMENT_NOT_FOUND,
        Fault.UNCLEAR,
        r"Could not find conda environment: (\S+)"
        r"|There is no (?:conda env called|venv at) (.+)\. Make|No conda, mamba|the built environment is gone"
        r"|There is no image (.+), or this node|has no Apptainer, Singularity or Pyxis to run (.+) with"
        r"|Cannot activate, prefix does not exist at: '(.+)'",
        "its environment {name} was not found on the node.",
        "hpckit doctor --job",
    ),
    Signature(
        Cause.COMMAND_NOT_FOUND,
        Fault.PROGRAM,
        r"(?<!\S)([^\s:]{1,200}): command not found|Failed to spawn: `(.+)`"
        r"|execve\(\): ([^\s:]{1,200}): No such file|: [0-9]+: ([^\s:]{1,200}): not found",
        "the command {name} was not found.",
        "check its name, or {choose}, then: {submit}",
    ),
    Signature(
        Cause.FILE_NOT_FOUND,
        Fault.PROGRAM,
        r"can't open file '(.+)'|No such file or directory: '(.+?)'(?: -> |\s*$)"
        r"|(?<!\S)'?(?!(?:[Cc]ause|by|[Ee]rror):)([^\s:']{1,200})'?(?: for reading)?"
        r": No such file or directory(?! \(os)",
        "there is no file {name}.",
        "correct the path, then: {submit}",
    ),
    Signature(
        Cause.EXCEPTION,
        Fault.PROGRAM,
        rf"\A(?:{_BUGS})Error\b|device-side assert triggered|Xid\b.*\b(?:13|31|43|45|68|109),",
        "{error}",
        "fix the error, then: {submit}",
    ),
)
NCCL_TIMEOUT = Signature(
    Cause.NCCL_TIMEOUT,
    Fault.UNCLEAR,
    r"Watchdog caught collective operation timeout|NCCL.*(?:[Tt]imed out|(?:operation|watchdog|collective) timeout)"
    r"|Timeout at NCCL work",
    "NCCL timed out, because one rank hung, died or did not make the same calls as the others.",
    "find that rank with: NCCL_DEBUG=INFO {rerun}",
)


class Match(NamedTuple):
    signature: Signature
    name: str | None


def match(text: str) -> Match | None:
    for signature in SIGNATURES:
        if found := re.search(signature.pattern, text, re.MULTILINE):
            return Match(signature, next(filter(None, found.groups()), None))
    return None
