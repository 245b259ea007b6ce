"""A pass lets a browser in for a while, without showing the token that signed it."""

import hmac
import time

ADMIN_ID = "admin"
JOB_PREFIX = "job-"
"""Before a job's id, the id of a pass that shows that job and nothing else."""
LINK_SECONDS = 12 * 3600
SESSION_SECONDS = 30 * 86400


def signature(token: str, text: str) -> str:
    return hmac.digest(
        token.encode(errors="replace"), text.encode(errors="replace"), "sha256"
    ).hex()[:32]


def write_pass(token: str, purpose: str, token_id: str, expiry: int) -> str:
    return f"{token_id}.{expiry}.{signature(token, f'{purpose} {token_id} {expiry}')}"


def login_link(
    url: str, token: str, path: str = "", token_id: str = ADMIN_ID, seconds: int = LINK_SECONDS
) -> str:
    code = write_pass(token, "login", token_id, int(time.time()) + seconds)
    return f"{url}/login?code={code}" + (path and f"&next={path}")


def job_link(url: str, token: str, job_id: str, path: str, on_terminal: bool) -> str:
    """What is not a terminal may be a log, whose readers get to see this job alone."""
    if on_terminal:
        return login_link(url, token, path)
    return login_link(url, token, path, JOB_PREFIX + job_id, SESSION_SECONDS)
