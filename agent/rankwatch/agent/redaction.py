"""Removes secrets from text before it leaves the node."""

import os
import re
import threading
from collections.abc import Iterable

from rankwatch.probe.secrets import WORD, secrets_in

MASK = "***"
MAX_SECRETS = 1024
_AFTER_PREFIX = [
    re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"),
    re.compile(r"(://)[^/\s:@]{16,}(?=@)"),
    re.compile(rf"({WORD}['\"]?\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^\s,&]+)", re.I),
    re.compile(rf"(-(?:{WORD}|key)\s+|_{WORD}\s+)(?:'[^']*'|[^\s-]\S*)", re.I),
    re.compile(
        r"([-_]key=|[?&](?:sig|signature|x-amz-signature|x-goog-signature|key)=)[^\s&]+", re.I
    ),
    re.compile(r"(\b(?:Bearer|Basic)\s+)[\w.~+/=-]{12,}"),
    re.compile(r"(hooks\.slack\.com/|discord\.com/api/webhooks/)\S+"),
]
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|xox[abprs]-[\w-]+"
    r"|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|wandb_v1_\w+|eyJ[\w-]+\.[\w-]+\.[\w-]+"
    r"|[0-9a-f]{40}(?![\w/]))"  # A W&B key. A git commit looks the same, and is lost with it.
)


_secrets = secrets_in(os.environ)
_learning = threading.Lock()


def learn(secrets: Iterable[str]) -> None:
    """A job may have secrets that we were not started with: a script's, or those of a .env file."""
    global _secrets
    with _learning:
        _secrets = list(dict.fromkeys([*secrets, *_secrets]))[:MAX_SECRETS]


def redact(text: str) -> str:
    for secret in sorted((each for each in _secrets if each in text), key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in _AFTER_PREFIX:
        text = pattern.sub(rf"\1{MASK}", text)
    return _KNOWN_SHAPES.sub(MASK, text)
