"""The rules on snapshots that gloo cannot stage. Each table is one kind."""

import pytest
from snapshots import (
    NOW,
    PID,
    advances,
    at,
    ended,
    idle,
    left,
    op,
    rank,
    snapshot,
    syncs,
    transfer,
    works,
)

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.diagnosis.snapshot import Pause
from rankwatch.wire.observations import Frame, Gpu, Hardware, Line, Op, Raised

PAIRS = {"a": [0, 1], "b": [0, 1]}
PEER_GONE = "DistBackendError: NCCL error: ncclRemoteError"
WATCHDOG = {"output": (Line("Watchdog caught collective operation timeout", 0),)}
BACKWARD = (Frame("/v/site-packages/torch/autograd/graph.py", 8, "_engine_run_backward"), *at(3))
IN_BARRIER = (Frame("/v/torch/distributed/distributed_c10d.py", 8, "barrier"), *at(3))
IN_REPLAY = (Frame("/v/site-packages/torch/cuda/graphs.py", 8, "replay"), *at(3))
GPU = Gpu("3b:00", "GPU 3 (H100)", (PID,), "0% busy, 70 W")
XID = {"hardware": Hardware((GPU,), (Line("NVRM: Xid (PCI:0000:3b:00): 79, fell", 0),))}
OTHERS_XID = {"hardware": Hardware((GPU,), (Line("NVRM: Xid (PCI:0000:9a:00): 79, fell", 0),))}


def sized(elements, name="all_reduce"):
    return op(5, name, sizes=f"Float[{elements}]", elements=elements)


def done(each):
    return syncs(op(6), finished=(each,))


def copies(seconds, **more):
    return syncs(names=("copy_",), seconds=9999, device_seconds=seconds, **more)


CASES = {
    "blocked": {
        "waiters_spin_and_the_culprit_is_idle": ([1], snapshot([syncs(op(5), op(6)), idle()])),
        "culprit_is_furthest_ahead_in_another_group": (
            [1],
            snapshot([syncs(op(5, group="a")), idle(finished=(op(900),))], groups=PAIRS),
        ),
        "waiters_set_up_a_communicator_lazily": (
            [2],
            snapshot([rank(call=op(0)), rank(call=op(0)), idle()]),
        ),
        "waiter_holds_the_gil_in_a_cuda_call": (
            [2],
            snapshot([syncs(op(5)), rank(answered=False, line=9), idle()]),
        ),
        "waiters_are_in_a_custom_kernel": ([2], snapshot([syncs(), syncs(), idle()])),
        "waiters_replay_a_graph": ([1], snapshot([syncs(names=(), frames=IN_REPLAY), idle()])),
        "waiters_copy_behind_a_graph": ([1], snapshot([copies(20), idle()])),
        "culprit_reads_on_a_line_that_copies": (
            [1],
            snapshot([syncs(op(5)), copies(20, busy=False, wait="file")]),
        ),
        "old_posted_receive_is_no_wait": (
            [1],
            snapshot([syncs(op(5)), rank(transfer("recv", 0, overtaken=True), wait="file")]),
        ),
        "batch_waits_for_the_neighbour_that_is_missing": (
            [2],
            snapshot(
                [
                    syncs(transfer("send", 1)),
                    syncs(transfer("recv", 0), transfer("send", 2)),
                    idle(),
                ]
            ),
        ),
        "cycle_of_async_ops_waits_for_a_third": (
            [2],
            snapshot(
                [syncs(op(1, group="a"), op(5)), syncs(op(1, group="b"), op(5)), idle()],
                groups=PAIRS,
            ),
        ),
        "seen_culprit_beside_an_unseen_rank": ([1], snapshot([syncs(op(5)), idle(), None])),
        "waiter_entered_its_call_after_its_ops_were_read": (
            [1],
            snapshot([rank(frames=IN_BARRIER, wait="lock"), idle()]),
        ),
        "no_recorder_but_counters": (
            [1],
            snapshot(
                [
                    rank(counters=(8,), recorded=False, frames=BACKWARD),
                    idle(counters=(7,), recorded=False),
                ],
                "gloo",
            ),
        ),
        "learnt_pause_still_alerts_before_the_timeout": (
            [1],
            snapshot([syncs(op(5)), idle()], timeout=70, learnt={Pause("train.py:5", False): 999}),
        ),
        "all_stuck_in_teardown": ([0, 1], snapshot([rank(call=Op("destroy_process_group"))] * 2)),
    },
    "mismatch": {
        "only_the_odd_size_hangs": (
            [0],
            snapshot([syncs(sized(7)), done(sized(8)), done(sized(8))]),
        ),
        "tie_blames_both": ([0, 1], snapshot([syncs(op(5)), syncs(op(5, "broadcast"))])),
    },
    "deadlock": {
        "proved_at_once": (
            [0, 1],
            snapshot(
                [syncs(op(1, group="a"), seconds=2), syncs(op(1, group="b"), seconds=2)],
                groups=PAIRS,
            ),
        ),
        "both_queued_in_opposite_orders": (
            [0, 1],
            snapshot(
                [
                    syncs(op(1, group="a"), op(1, group="b")),
                    syncs(op(1, group="b"), op(1, group="a")),
                ],
                groups=PAIRS,
            ),
        ),
        "spinning_in_an_ordinary_line": (
            [0, 1],
            snapshot([rank(op(1, group=name), busy=True) for name in PAIRS], groups=PAIRS),
        ),
    },
    "crashed": {
        "exception_stuck_in_finally": (
            [1],
            snapshot(
                [
                    syncs(op(5)),
                    rank(call=Op("destroy_process_group"), handling=Raised("KeyError: 1", at(4))),
                ]
            ),
        ),
        "victim_raises_before_the_culprit_is_gone": (
            [1],
            snapshot([ended(60, error=PEER_GONE, code=1), ended(59.7, code=-9)]),
        ),
        "later_kills_are_the_launchers": (
            [0],
            snapshot([ended(60, code=1, frames=at(2)), ended(30, code=-9)]),
        ),
        "left_with_zero_and_nobody_notices": (
            [1],
            snapshot([syncs(op(5)), ended(code=0, frames=at(2))]),
        ),
    },
    "frozen": {
        "uninterruptible": ([1], snapshot([syncs(op(5)), rank(state="D", wait="file")])),
        "stopped_after_queueing_the_op": ([1], snapshot([syncs(op(5)), rank(op(5), state="T")])),
    },
    "node_lost": {
        "every_node": ([0, 1], snapshot([idle(node={"heard_at": NOW - 40})] * 2)),
    },
    "device": {
        "peers_finished": ([0], snapshot([syncs(op(5)), done(op(5)), done(op(5))])),
        "never_started": ([1], snapshot([syncs(op(5, started=True)), syncs(op(5))])),
        "xid_on_its_gpu": ([1], snapshot([syncs(op(5)), syncs(op(5), node=XID)])),
    },
    "transport": {
        "all_entered": ([], snapshot([syncs(op(5))] * 3)),
        "uneven_all_to_all_is_no_mismatch": (
            [],
            snapshot([syncs(sized(n, "all_to_all")) for n in (7, 8, 8)]),
        ),
        "xid_on_another_jobs_gpu": ([], snapshot([syncs(op(5)), syncs(op(5), node=OTHERS_XID)])),
    },
    "unexplained": {
        "culprit_has_no_agent": ([1], snapshot([syncs(op(5)), None])),
        "all_hang_inside_a_graph": (
            [],
            snapshot([syncs(seconds=9999, device_seconds=301), copies(301)]),
        ),
        "watchdogs_victims_are_not_culprits": (
            [],
            snapshot([rank(ending=ended(code=-6).ending, node=WATCHDOG)] * 2, final=True),
        ),
    },
    "slow": {
        "half_the_timeout": ([1], snapshot([syncs(op(5), seconds=301), works(seconds=301)])),
        "advances_in_its_own_group": ([1], snapshot([syncs(op(5), seconds=301), advances()])),
    },
    None: {
        "graph_replay_spinning": (None, snapshot([syncs(seconds=9999)] * 2)),
        "graph_replay_with_blocking_sync": (None, snapshot([syncs(busy=False, seconds=9999)] * 2)),
        "long_queue_of_graphs": (None, snapshot([copies(200)] * 2)),
        "one_rank_still_replays": (None, snapshot([copies(999), syncs(seconds=9999)])),
        "long_copy_on_the_cpu": (None, snapshot([copies(999)] * 2, "gloo")),
        "graph_was_suspended": (None, snapshot([copies(999)] * 2, resumed_at=NOW - 20)),
        "gpu_evaluation_on_one_rank": (None, snapshot([syncs(op(5)), syncs(busy=False)])),
        "reading_weights_in_d_state": (None, snapshot([syncs(op(5)), works(state="D")])),
        "learnt_pause": (
            None,
            snapshot([syncs(op(5)), idle()], learnt={Pause("train.py:5", False): 45}),
        ),
        "waiter_has_only_just_come": (None, snapshot([syncs(op(5), seconds=2), idle()])),
        "just_resumed": (None, snapshot([syncs(op(5)), idle()], resumed_at=NOW - 5)),
        "peer_has_queued_the_op_and_is_on_its_way": (
            None,
            snapshot([*[syncs(op(5), counters=(5,))] * 2, advances(counters=(5,))]),
        ),
        "only_the_agent_is_lost": (None, snapshot([advances(), idle(node={"heard_at": NOW - 99})])),
        "cycle_seen_at_different_times": (
            None,
            snapshot(
                [
                    syncs(op(1, group="a"), seconds=1.1),
                    syncs(op(1, group="b"), seconds=3, node={"heard_at": NOW - 2}),
                ],
                groups=PAIRS,
            ),
        ),
        "cycle_whose_ranks_compute": (
            None,
            snapshot([works(op(1, group=name)) for name in PAIRS], groups=PAIRS),
        ),
        "finished_early_beside_a_busy_rank": (
            None,
            snapshot([syncs(op(5, "broadcast")), ended(code=0), works()]),
        ),
        "elastic_launcher_dismisses_its_ranks": (
            None,
            snapshot([ended(code=1, dismissed=True, frames=at(2))] * 2),
        ),
        "counter_of_a_destroyed_group_is_stale": (
            None,
            snapshot([works(counters=(9,), recorded=False), left(counters=(7,), recorded=False)]),
        ),
        "rank_ends_before_its_peer_says_that_both_joined": (
            None,
            snapshot([ended(0.5, code=0), rank(call=Op("init_process_group"), phase="joining")]),
        ),
        "traced": (None, snapshot([syncs(op(5)), rank(state="t")])),
    },
}


@pytest.mark.parametrize(
    ("kind", "case"), [(kind, case) for kind, table in CASES.items() for case in table]
)
def test_verdict(kind, case):
    culprits, seen = CASES[kind][case]
    verdict = diagnose(seen, NOW).verdict
    assert (verdict and verdict.kind, verdict and list(verdict.culprits)) == (kind, culprits), (
        verdict
    )


def evidence(ranks):
    verdict = diagnose(snapshot(ranks), NOW).verdict
    return verdict, "\n".join(verdict.evidence)


def test_evidence_says_how_the_culprits_node_differs_and_when_the_job_dies():
    usual, odd = {"facts": {"torch": "2.9"}}, {"facts": {"torch": "2.9", "NCCL_IB_DISABLE": "1"}}
    _, text = evidence([syncs(op(5), node=usual), syncs(op(5), node=usual), idle(node=odd)])
    assert "node-2 differs from the other nodes: NCCL_IB_DISABLE is 1, not unset" in text
    assert "ends the job in 9 min; 3 GPUs" in text


def test_dead_port_names_its_node_and_what_was_unseen_is_said():
    unseen = Hardware(unseen=("the kernel's log",))
    verdict, text = evidence(
        [
            syncs(op(5), node={"hardware": unseen}),
            syncs(op(5), node={"hardware": Hardware(ports=("mlx5_0/1 is DOWN",))}),
        ]
    )
    assert (verdict.kind, verdict.culprit_nodes, verdict.suspect) == (
        "transport",
        ("node-1",),
        "hardware",
    )
    assert "mlx5_0/1 is DOWN" in text
    assert "not seen: the kernel's log" in text


def test_known_message_is_quoted_and_what_all_print_is_not():
    common = Line("Token indices are long", 61, 200)
    odd = (
        Line("Failed to initialize RSMI device mutex after 5 seconds.", 62),
        common,
        Line("\x1b[2Jmine", 61),
    )
    verdict, text = evidence(
        [
            syncs(op(5), node={"output": (common,), "output_at": NOW}),
            idle(node={"output": odd, "output_at": NOW}),
        ]
    )
    assert ("RSMI" in text, "mine" in text, "Token" in text, "\x1b" in text) == (
        True,
        True,
        False,
        False,
    )
    assert "/dev/shm" in verdict.advice


def test_verdict_on_a_huge_job_fits_a_phone():
    verdict, text = evidence([idle(line=n) if n % 3 else syncs(op(5)) for n in range(3000)])
    assert len(verdict.culprits) == 2000
    assert len(verdict.summary + text) <= 4000
