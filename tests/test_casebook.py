"""When a job's later verdicts change its incident."""

import pytest
from msgspec.structs import replace
from snapshots import NOW, at, idle, op, rank, snapshot, syncs, works

from rankwatch.diagnosis.diagnose import diagnose
from rankwatch.server.casebook import Casebook
from rankwatch.wire.observations import Frame


def alerts(*stages):
    """Each stage is seen for ten seconds."""
    casebook, sent = Casebook(), []
    for second, ranks in enumerate(stage for stage in stages for _ in range(10)):
        seen = snapshot(ranks)
        assessment = diagnose(seen, NOW)
        if action := casebook.review(assessment, seen, 1, NOW + second).action:
            sent.append((action, assessment.verdict.kind, list(assessment.verdict.culprits)))
    return sent


def in_op(name):
    return syncs(op(5, name), counters=(5,))


def one_step_on(each):
    return replace(each, pulse=replace(each.pulse, changes=1))


MUTE = rank(answered=False, line=9, counters=(5,))
MISMATCH = [in_op("barrier"), in_op("all_reduce"), in_op("all_reduce")]


@pytest.mark.parametrize("mute", [{0}, {1}, {0, 1}])
def test_verdict_stands_while_a_rank_that_showed_its_op_cannot_answer(mute):
    faded = [MUTE if number in mute else each for number, each in enumerate(MISMATCH)]
    assert alerts(MISMATCH, faded, MISMATCH) == [("open", "mismatch", [0])]


def test_op_that_is_learnt_after_the_alert_is_added_quietly():
    in_call = (Frame("/v/torch/distributed/distributed_c10d.py", 8, "all_reduce"), *at(3))
    assert alerts([rank(answered=False, frames=in_call), idle()], [syncs(op(5)), idle()]) == [
        ("open", "blocked", [1]),
        ("amend", "blocked", [1]),
    ]


def test_rank_that_went_on_and_then_holds_the_gil_is_the_new_culprit():
    after = [one_step_on(idle(answered=False)), one_step_on(syncs(op(6)))]
    assert alerts([syncs(op(5)), idle()], after) == [
        ("open", "blocked", [1]),
        ("update", "blocked", [0]),
    ]


def test_slow_rank_that_is_stopped_is_an_update():
    waiter = syncs(op(5), seconds=301)
    assert alerts([waiter, works(seconds=301)], [waiter, rank(state="T", answered=False)]) == [
        ("open", "slow", [1]),
        ("update", "frozen", [1]),
    ]
