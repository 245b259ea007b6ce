"""Seeded: the culprits are exactly the injected ranks, and a healthy run has no incident."""

import os

import pytest

from rankwatch.simulation.faults import FAULTS, HARMLESS
from rankwatch.simulation.trial import random_trial

SEEDS = range(int(os.environ.get("TEST_SEEDS", 60)))


@pytest.mark.parametrize("fault", FAULTS + HARMLESS)
def test_one_right_alert_for_a_fault_and_none_otherwise(fault):
    complaints = {seed: random_trial(seed, fault).complaint for seed in SEEDS}
    assert {seed: complaint for seed, complaint in complaints.items() if complaint} == {}


def test_simulate_plays_a_stall_over_the_real_wire(rig, server, name):
    done = rig.call(
        "simulate",
        "--job",
        name,
        "--ranks",
        "256",
        "--seconds",
        "14",
        "--stall",
        "77",
        env=server.env,
    )
    assert done.returncode == 0, done.stderr
    incident = server.alert(name)
    assert (incident["culprits"], incident["culprit_nodes"]) == ([77], ["node-9"])
    assert len(incident["waiting"]) == 255
    assert incident["summary"].encode() in done.stdout
