"""An incident as text, the same in terminals, chats and the clipboard."""

from collections.abc import Iterator

from rankwatch.diagnosis.wording import printable
from rankwatch.server.records import Incident

_VERBS = {
    "crashed": "has crashed",
    "rendezvous": "cannot assemble",
    "node_lost": "has lost a node",
    "slow": "is waiting",
    "straggler": "is slowed",
}


def headline(incident: Incident) -> str:
    if incident.resolved_at:
        return printable(f"{incident.job_name}, resolved: {incident.summary}")
    return printable(
        f"{incident.job_name} {_VERBS.get(incident.kind, 'is stalled')}: {incident.summary}"
    )


def incident_lines(incident: Incident) -> Iterator[str]:
    yield headline(incident)
    ending = (
        f"resolved: {incident.resolution}" if incident.resolved_at else f"next: {incident.advice}"
    )
    for line in (*incident.evidence, ending, incident.url):
        if line:
            yield f"  {printable(line)}"
