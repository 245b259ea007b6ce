"""Removes secrets from text before it leaves the node."""

import functools
import os
import re

MASK = "***"
MIN_SECRET_CHARS = 8

_SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|api[-_]?key|access[-_]?key|private[-_]?key|credentials?)"
)
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$|_KEY$|_PASS$|WEBHOOK|SECRET", re.I)
_AFTER_PREFIX = [
    re.compile(r"(://[^/\s:@]*:)[^/\s]+(?=@)"),
    re.compile(r"(://)[^/\s:@]{16,}(?=@)"),
    re.compile(rf"({_SECRET_WORD}['\"]?\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^\s,&]+)", re.I),
    re.compile(rf"(-(?:{_SECRET_WORD}|key)\s+|_{_SECRET_WORD}\s+)(?:'[^']*'|[^\s-]\S*)", re.I),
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


@functools.cache
def _secrets_in_environment() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    return sorted((v for v in values if len(v) >= MIN_SECRET_CHARS), key=len, reverse=True)


def redact(text: str) -> str:
    for secret in _secrets_in_environment():
        text = text.replace(secret, MASK)
    for pattern in _AFTER_PREFIX:
        text = pattern.sub(rf"\1{MASK}", text)
    return _KNOWN_SHAPES.sub(MASK, text)
