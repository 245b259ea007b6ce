"""Stored records for tests."""

from rankwatch.server.records import Incident, Job, new_id, utc_now


def job(**changes):
    fields = {
        "id": new_id(),
        "name": "llama",
        "owner": "ana",
        "command": "torchrun",
        "started_at": utc_now(),
        "updated_at": utc_now(),
    }
    return Job(**fields | changes)


def incident(job_id="job", **changes):
    fields = {
        "id": new_id(),
        "job_id": job_id,
        "job_name": "llama",
        "owner": "ana",
        "kind": "blocked",
        "severity": "critical",
        "url": "http://127.0.0.1/incidents/1",
        "opened_at": utc_now(),
        "resolved_at": None,
        "culprits": [3],
        "culprit_nodes": ["node-1"],
        "waiting": [0],
        "op": "all_reduce",
        "summary": "rank 3 is blocked",
        "evidence": ["at data.py:88"],
        "advice": "Check the mount.",
        "suspect": "code",
        "site": "data.py:88",
    }
    return Incident(**fields | changes)
