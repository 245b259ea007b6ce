"""An alert as each service wants it: within its limits, and with the job's text kept as text."""

import html
import re
from collections.abc import Callable
from typing import Any

from rankwatch.diagnosis.wording import names_text, rank_list, shorten
from rankwatch.server.alerts.endpoints import Endpoint
from rankwatch.server.storage.outbox import Alert
from rankwatch.server.text import headline

Payload = dict[str, Any]

SLACK_HEADER_CHARS, SLACK_SECTION_CHARS = 150, 3000  # Block Kit's reference
# Discord's limits for an embed
DISCORD_TITLE_CHARS, DISCORD_DESCRIPTION_CHARS, DISCORD_FIELD_CHARS = 256, 4096, 1024
PAGERDUTY_SUMMARY_CHARS = 1024  # Events API v2
TEAMS_TEXT_CHARS = 4000  # At up to 4 bytes each, this keeps a card below the 28 KB of Teams.

_COLOURS = {"critical": 0xD1242F, "warning": 0xBF8700, "resolved": 0x1A7F37}


def _tone(alert: Alert) -> str:
    return "resolved" if alert.data.resolved_at else alert.data.severity


def _details(alert: Alert) -> list[str]:
    return [] if alert.data.resolved_at else alert.data.evidence


def _closing(alert: Alert) -> str:
    return f"Resolved: {alert.data.resolution}." if alert.data.resolved_at else alert.data.advice


def _fit(text: str, limit: int, escape: Callable[[str], str]) -> str:
    """Cut before escaping, so that no escape is cut in half, but measure after it."""
    keep = limit
    while len(escaped := escape(shorten(text, keep))) > limit:
        keep -= max(1, (len(escaped) - limit) // 5)
    return escaped


def _no_fences(text: str) -> str:
    return text.replace("`", "'")


def slack(alert: Alert, endpoint: Endpoint) -> Payload:
    def escape(text: str) -> str:
        return html.escape(_no_fences(text), quote=False)

    def plain(text: str) -> Payload:
        return {"type": "plain_text", "text": text, "emoji": False}

    def markup(text: str) -> Payload:
        return {"type": "section", "text": {"type": "mrkdwn", "text": text, "verbatim": True}}

    incident, title = alert.data, headline(alert.data)
    blocks = [
        {
            "type": "header",
            "text": plain(
                _fit(title.removesuffix(f": {incident.summary}"), SLACK_HEADER_CHARS, escape)
            ),
        },
        {"type": "section", "text": plain(_fit(incident.summary, SLACK_SECTION_CHARS, escape))},
    ]
    if details := _details(alert):
        blocks.append(
            markup("```" + _fit("\n".join(details), SLACK_SECTION_CHARS - 6, escape) + "```")
        )
    blocks.append(
        {"type": "section", "text": plain(_fit(_closing(alert), SLACK_SECTION_CHARS, escape))}
    )
    if incident.url:
        blocks.append(markup(f"<{escape(incident.url)}|Open the incident>"))
    return {"text": escape(title), "blocks": blocks, "mrkdwn": False, "unfurl_links": False}


def discord(alert: Alert, endpoint: Endpoint) -> Payload:
    def escape(text: str) -> str:
        return re.sub(r"([\\*_~`|>\[\]()#<@-])", r"\\\1", text)

    incident = alert.data
    details = _fit(
        "\n".join([incident.summary, *_details(alert)]), DISCORD_DESCRIPTION_CHARS - 8, _no_fences
    )
    embed = {
        "title": _fit(headline(incident), DISCORD_TITLE_CHARS, escape),
        "url": incident.url,
        "color": _COLOURS[_tone(alert)],
        "description": f"```\n{details}\n```",
        "fields": [{"name": "Next", "value": _fit(_closing(alert), DISCORD_FIELD_CHARS, escape)}],
    }
    return {"embeds": [embed], "allowed_mentions": {"parse": []}}


def teams(alert: Alert, endpoint: Endpoint) -> Payload:
    def block(text: str, **style: str) -> Payload:
        """A TextBlock is Markdown; a TextRun is not."""
        run = {"type": "TextRun", "text": shorten(text, TEAMS_TEXT_CHARS), **style}
        return {"type": "RichTextBlock", "inlines": [run]}

    colour = {"critical": "Attention", "warning": "Warning", "resolved": "Good"}[_tone(alert)]
    card = {
        "type": "AdaptiveCard",
        "version": "1.4",
        "msteams": {"width": "Full"},
        "body": [
            block(headline(alert.data), weight="Bolder", color=colour),
            *(block(line, fontType="Monospace") for line in _details(alert)),
            block(_closing(alert)),
        ],
        "actions": [
            {"type": "Action.OpenUrl", "title": "Open the incident", "url": alert.data.url}
        ],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


def pagerduty(alert: Alert, endpoint: Endpoint) -> Payload:
    incident = alert.data
    event: Payload = {"routing_key": endpoint.key, "dedup_key": incident.id}
    if incident.resolved_at:
        return event | {"event_action": "resolve"}
    if incident.acknowledged_at:
        return event | {"event_action": "acknowledge"}
    details = {
        "evidence": incident.evidence,
        "advice": incident.advice,
        "culprits": rank_list(incident.culprits),
    }
    return event | {
        "event_action": "trigger",
        "payload": {
            "summary": shorten(headline(incident), PAGERDUTY_SUMMARY_CHARS),
            "source": names_text(incident.culprit_nodes) or incident.job_name,
            "severity": incident.severity,
            "component": incident.job_name,
            "class": incident.kind,
            "custom_details": details,
        },
        "links": [{"href": incident.url, "text": "Open the incident"}],
    }


def standard(alert: Alert, endpoint: Endpoint) -> Alert:
    return alert


FORMATTERS: dict[str, Callable[[Alert, Endpoint], object]] = {
    formatter.__name__: formatter for formatter in (standard, slack, discord, teams, pagerduty)
}
