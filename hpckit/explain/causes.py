"""The causes that `why`, `ps` and `show` report. Their values are public: they are in the JSON and in the manual."""

from enum import Enum


class Cause(str, Enum):
    """Why a job is in its state. Run records store these values, so do not rename one."""

    # The job is waiting.
    STARTING = "starting"
    PRIORITY = "priority"
    RESOURCES = "resources"
    DEPENDENCY = "dependency"
    BEGIN_TIME = "begin_time"
    ARRAY_LIMIT = "array_limit"
    RESERVATION = "reservation"
    HELD = "held"
    HELD_BY_ADMIN = "held_by_admin"
    USAGE_LIMIT = "usage_limit"
    BUDGET_SPENT = "budget_spent"
    MAINTENANCE = "maintenance"
    NODES_UNAVAILABLE = "nodes_unavailable"
    PARTITION_DOWN = "partition_down"
    UNCONFIRMED = "unconfirmed"
    WAITING = "waiting"

    # The job cannot start, or never started.
    NEVER_STARTS = "never_starts"
    NOT_PERMITTED = "not_permitted"
    DEPENDENCY_FAILED = "dependency_failed"
    NO_BEST_TRIAL = "no_best_trial"
    NEVER_SUBMITTED = "never_submitted"
    MISSING_LOG_FOLDER = "missing_log_folder"

    # The job's state tells the cause.
    RUNNING = "running"
    COMPLETED = "completed"
    SUSPENDED = "suspended"
    UNKNOWN = "unknown"
    CANCELLED = "cancelled"
    OUT_OF_MEMORY = "out_of_memory"
    TIME_LIMIT = "time_limit"
    PREEMPTED = "preempted"
    NODE_FAILURE = "node_failure"
    STOPPED_EARLY = "stopped_early"
    REQUEUE_LIMIT = "requeue_limit"
    REQUEUE_FAILED = "requeue_failed"
    HANG = "hang"
    STARTED_OVER = "started_over"

    # The job failed, and its log or exit code tells the cause.
    CUDA_OUT_OF_MEMORY = "cuda_out_of_memory"
    COMMAND_NOT_FOUND = "command_not_found"
    MODULE_NOT_FOUND = "module_not_found"
    LIBRARY_NOT_FOUND = "library_not_found"
    FILE_NOT_FOUND = "file_not_found"
    ENVIRONMENT_NOT_FOUND = "environment_not_found"
    ENVIRONMENT_MODULE_NOT_FOUND = "environment_module_not_found"
    FILE_LEFT_OUT = "file_left_out"
    FILE_READ_ONLY = "file_read_only"
    NOT_AS_SUBMITTED = "not_as_submitted"
    OFFLINE = "offline"
    DISK_FULL = "disk_full"
    NCCL_TIMEOUT = "nccl_timeout"
    NODE_FAULT = "node_fault"
    NETWORK = "network"
    SHARED_MEMORY = "shared_memory"
    NO_GPU = "no_gpu"
    WRONG_BUILD = "wrong_build"
    DAMAGED_CHECKPOINT = "damaged_checkpoint"
    SHARED_CACHE = "shared_cache"
    SETUP_FAILED = "setup_failed"
    EXCEPTION = "exception"
    KILLED = "killed"
    FAILED = "failed"

    # The run is on a cloud.
    OUTBID = "outbid"
    RENTAL_LIMIT = "rental_limit"
    RESULTS_ON_DISK = "results_on_disk"
    RESULTS_ON_VOLUME = "results_on_volume"
    MACHINE_GONE = "machine_gone"

    # The run is a sweep or a trial.
    PRUNED = "pruned"
    TRIALS_FAILED = "trials_failed"
    TRIALS_LEFT = "trials_left"
    METRIC_MISSING = "metric_missing"

    __str__ = str.__str__  # as StrEnum, which Python 3.10 lacks
