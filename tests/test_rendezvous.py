"""Real jobs that never start."""

import socket

from rig import JOBS, free_port, run_command, start_tasks, text_of, torchrun


def start_nodes(rig, server, name, nodes, launches):
    for index, (node_rank, master, port) in enumerate(launches):
        options = (
            f"--nnodes={nodes}",
            f"--node_rank={node_rank}",
            f"--master_addr={master}",
            f"--master_port={port}",
        )
        command = [*run_command(name, node=f"node-{index}"), *torchrun(1, *options)]
        rig.start([*command, JOBS / "hangs.py", "on_cue"], server.env)
    incident = server.alert(name, rig=rig)
    assert incident["kind"] == "rendezvous", text_of(incident)
    return incident


def test_unresolvable_master(rig, server, name):
    port = free_port()
    incident = start_nodes(
        rig, server, name, 2, [(0, "127.0.0.1", port), (1, "head.invalid", port)]
    )
    assert incident["summary"] == "node-1 cannot resolve the master's name, head.invalid"


def test_duplicate_node_rank(rig, server, name):
    port = free_port()
    incident = start_nodes(rig, server, name, 3, [(rank, "127.0.0.1", port) for rank in (0, 1, 1)])
    assert incident["summary"] == "node-1, node-2 each claim node rank 1"


def test_refused_port(rig, server, name):
    incident = start_nodes(
        rig, server, name, 2, [(rank, "127.0.0.1", free_port()) for rank in (0, 1)]
    )
    assert "refused" in incident["summary"]
    assert incident["culprit_nodes"] == ["node-1"]


def test_filtered_port(rig, server, name):
    """A listener whose queue is full drops every SYN, as a firewall does."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        ports = free_port(), full.getsockname()[1]
        incident = start_nodes(
            rig, server, name, 2, [(rank, "127.0.0.1", ports[rank]) for rank in (0, 1)]
        )
    assert "filtered" in incident["summary"]
    assert incident["culprit_nodes"] == ["node-1"]


def test_address_that_the_script_gives_is_the_one_that_is_checked(rig, server, name):
    ports = [free_port(), free_port()]
    start_tasks(
        rig,
        server,
        name,
        "launched.py slurm",
        env=lambda rank: {"PORT": str(ports[rank]), "SLURM_PROCID": str(rank)},
    )
    assert (
        f"127.0.0.1:{ports[1]}, refused the connection from node-1" in server.alert(name)["summary"]
    )


def test_missing_node(rig, server, name):
    incident = start_nodes(rig, server, name, 2, [(0, "127.0.0.1", free_port())])
    assert "only 1 of 2 nodes have started; node rank 1 is missing" in incident["summary"]


def test_fewer_tasks_than_the_world_size(rig, server, name):
    start_tasks(rig, server, name, "hangs.py on_cue", env=lambda _: {"WORLD_SIZE": "3"})
    incident = server.alert(name)
    assert (incident["kind"], incident["culprits"]) == ("rendezvous", [2])
    assert "2 of 3 tasks" in incident["summary"]


def test_two_tasks_with_one_rank(rig, server, name):
    start_tasks(
        rig, server, name, "hangs.py on_cue", 3, env=lambda rank: {"RANK": str(min(rank, 1))}
    )
    incident = server.alert(name, rig=rig)
    assert incident["kind"] == "rendezvous", text_of(incident)
    assert "more than one process claims rank 1" in incident["summary"]
