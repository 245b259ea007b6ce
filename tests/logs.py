"""Log lines in the formats of torch and its launchers, written for these tests."""

ALL_LINES = []


def line(text):
    ALL_LINES.extend(text.splitlines())
    return text + "\n"


def timeout(rank, seq, op="ALLREDUCE", elements=1024, local=None, prefix=True):
    tag = f"[rank{rank}]:" if prefix else ""
    return line(
        f"{tag}[E102 10:00:00.123 ProcessGroupNCCL.cpp:600] [Rank "
        f"{rank if local is None else local}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={elements}, "
        f"NumelOut={elements}, Timeout(ms)=600000) ran for 600021 milliseconds before timing out."
    )


def group_of(rank, group, local, seq):
    return line(
        f"[rank{rank}]:[E102 10:00:00.124 ProcessGroupNCCL.cpp:700] [PG ID 2 PG GUID "
        f"{group} Rank {local}]  failure detected "
        f"by watchdog at work sequence id: {seq} PG status: last enqueued work: {seq}, last "
        f"completed work: {seq - 1}"
    )


def dump_signal(rank, enqueued, completed):
    return line(
        f"[rank{rank}]:[E102 10:00:01.000 ProcessGroupNCCL.cpp:800] [PG ID 0 PG GUID "
        f"0(default_pg) Rank {rank}] Received a dump "
        "signal due to a collective timeout from  rank 1 and we will try our best to dump "
        "the debug info. Last enqueued NCCL "
        f"work: {enqueued}, last completed NCCL work: {completed}.This is most likely "
        "caused by incorrect usages"
    )


def traceback(rank, file, number, error):
    tag = "" if rank is None else f"[rank{rank}]: "
    return line(
        f'{tag}Traceback (most recent call last):\n{tag}  File "/job/{file}", line '
        f"{number}, in main\n{tag}    step()\n{tag}{error}"
    )


def table(*failures):
    """torchrun's summary, from (rank, exit code). The first is its root cause."""

    def entry(rank, code):
        return (
            f"[{rank}]:\n  time      : 2027-01-02_10:00:02\n  host      : host-a\n  rank      : "
            f"{rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 70{rank})\n  error_file: "
            "<N/A>\n"
        )

    others = "".join(entry(*failure) for failure in failures[1:])
    return line(
        f"train.py FAILED\n-----\nFailures:\n{others}-----\nRoot Cause (first observed "
        f"failure):\n{entry(*failures[0])}====="
    )


PEER_GONE = (
    "RuntimeError: [/src/third_party/gloo/gloo/transport/tcp/pair.cc:500] Connection closed by "
    "peer [10.0.0.1]:4000"
)
NO_IPV6 = (
    "[W102 10:00:00.1 socket.cpp:700] [c10d] The IPv6 network addresses of (head, 29500) "
    "cannot be retrieved (gai error: -2 - Name or service not known)."
)
UNREACHED = (
    "[E102 10:10:00.1 socket.cpp:900] [c10d] The client socket has timed out after 600000ms "
    "while trying to connect to (head, 29500)."
)
STEPS = "step 100 loss 2.5\n" * 400

# Each log's kind, its culprits, and something that the verdict must say.
CASES = {
    "counters_show_who_never_entered": (
        "".join(timeout(rank, 78) for rank in (1, 2, 3))
        + dump_signal(0, 77, 77)
        + dump_signal(1, 79, 77)
        + table((3, -6), (0, -15)),
        ("blocked", [0], "all_reduce #78"),
    ),
    "garbage_in_last_completed": (
        timeout(0, 9) + dump_signal(1, 9, 93459313471793) + dump_signal(2, 8, 8),
        ("blocked", [2], ""),
    ),
    "the_one_silent_rank": (
        "".join(timeout(rank, 5) * 3 for rank in (0, 1, 2, 4, 5, 6, 7)),
        ("unexplained", [3], ""),
    ),
    "a_lone_timeout_blames_nobody": (timeout(2, 5, prefix=False), ("unexplained", [], "victim")),
    "ops_differ": (
        timeout(0, 5, "BROADCAST") + timeout(1, 5) + timeout(2, 5),
        ("mismatch", [0], "broadcast"),
    ),
    "sizes_differ": (
        timeout(0, 5) + timeout(1, 5, elements=7) + timeout(2, 5),
        ("mismatch", [1], "7 elements"),
    ),
    "counters_of_another_group_prove_nothing": (
        timeout(4, 900, local=0) + group_of(4, "5", 0, 900) + dump_signal(0, 12, 12),
        ("unexplained", [], "all_reduce #900"),
    ),
    "desync_report": (
        timeout(0, 315)
        + line("  [3] finished collective #182, but didn't join collective #183 (count from 1)"),
        ("blocked", [3], ""),
    ),
    "monitored_barrier": (
        line(
            "[rank0]: RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 2000 ms"
        ),
        ("blocked", [2, 3], ""),
    ),
    "the_raiser_not_torchruns_root_cause": (
        traceback(0, "train.py", 9, PEER_GONE)
        + traceback(1, "data.py", 88, "KeyError: 'labels'")
        + table((0, 1), (1, 1), (2, -15)),
        ("crashed", [1], "data.py:88"),
    ),
    "exception_then_the_others_time_out": (
        traceback(0, "save.py", 3, "OSError: [Errno 28] No space left on device")
        + timeout(1, 5)
        + timeout(2, 5),
        ("crashed", [0], "No space left"),
    ),
    "killed_without_a_word": (
        traceback(0, "train.py", 9, PEER_GONE) + table((2, -9), (0, 1), (1, -15)),
        ("crashed", [2], "SIGKILL"),
    ),
    "old_torch_has_no_prefixes": (
        traceback(None, "train.py", 7, "ValueError: bad") + table((1, 1), (0, -15)),
        ("crashed", [1], "train.py:7"),
    ),
    "first_slurm_task": (
        line(
            "srun: error: host-b: task 9: Exited with exit code 2\nslurmstepd: error: *** "
            "STEP 7.0 ON host-a CANCELLED AT 2027-01-02T10:00:00 ***\nsrun: error: host-a: "
            "tasks 0-7: Killed"
        ),
        ("crashed", [9], "host-b"),
    ),
    "mpirun": (
        line(
            "mpirun noticed that process rank 3 with PID 0 on node host-c exited on signal "
            "11 (Segmentation fault)."
        ),
        ("crashed", [3], "SIGSEGV"),
    ),
    "node_failure": (
        line("srun: error: Node failure on host-b") + timeout(0, 5),
        ("node_lost", [], "host-b"),
    ),
    "unresolved": (line(NO_IPV6) + line(UNREACHED), ("rendezvous", [], "resolve")),
    "unreached": (line(UNREACHED), ("rendezvous", [], "head:29500")),
    "too_few_joined": (
        line(
            "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for "
            "clients. 3/4 clients joined."
        ),
        ("rendezvous", [], "3 of 4"),
    ),
    "only_a_known_message": (
        line("NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus"),
        ("unexplained", [], "PCIe"),
    ),
    "time_limit": (
        line(
            "slurmstepd: error: *** JOB 7 ON host-a CANCELLED AT 2027-01-02T10:00:00 DUE "
            "TO TIME LIMIT ***\nsrun: error: host-a: tasks 0-7: Killed"
        ),
        None,
    ),
    "harmless_warning": (line(NO_IPV6) + STEPS, None),
    "healthy": (STEPS, None),
}
