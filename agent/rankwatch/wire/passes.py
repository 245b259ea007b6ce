"""A pass lets a browser in for a while, without showing the token that signed it."""

import hmac
import time

ADMIN_ID = "admin"
LINK_SECONDS = 12 * 3600


def signature(token: str, text: str) -> str:
    return hmac.digest(
        token.encode(errors="replace"), text.encode(errors="replace"), "sha256"
    ).hex()[:32]


def write_pass(token: str, purpose: str, token_id: str, expiry: int) -> str:
    return f"{token_id}.{expiry}.{signature(token, f'{purpose} {token_id} {expiry}')}"


def login_link(url: str, token: str, path: str = "") -> str:
    code = write_pass(token, "login", ADMIN_ID, int(time.time()) + LINK_SECONDS)
    return f"{url}/login?code={code}" + (path and f"&next={path}")
