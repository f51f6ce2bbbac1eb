"""Telling the user's webhook of each incident, once."""

import html
import logging
import time
import uuid
from typing import Any

import requests

from calibmon.alarms.advice import incident_of
from calibmon.state.events import Event
from calibmon.store.ledger import Ledger

_log = logging.getLogger("calibmon")
_TIMEOUT_SECONDS = 10
# After this long, an attempt that reported nothing is taken to have died.
_LEASE_SECONDS = 3 * _TIMEOUT_SECONDS


def notify(url: str, ledger: Ledger, event: Event) -> None:
    """Post each incident once. The next command retries a failure, while the alarm lasts."""
    for alarm in event.state.alarms:
        if incident_of(alarm, event.state.alarms).kind != alarm.kind:
            continue
        opener = ledger.root.sibling(event.state.incidents[alarm.kind])
        if alarm.acknowledged or opener.is_deleted():
            continue
        (params, tags), key = opener.params_and_tags(), f"calibmon.webhook.{alarm.kind}"
        attempts = sum(name.startswith(key) for name in params)
        outcome = tags.get(key)
        if outcome == "delivered":
            continue
        if attempts and outcome != f"attempt {attempts} failed":
            started = float(params[f"{key}.{attempts}"].split()[0])
            if time.time() - started < _LEASE_SECONDS:
                continue
        if not opener.claim(f"{key}.{attempts + 1}", f"{time.time():.0f} {uuid.uuid4().hex}"):
            continue
        body = {
            "incident": f"{opener.id}-{alarm.kind}",
            "monitor": ledger.name,
            "kind": alarm.kind,
            "message": alarm.message,
            "columns": list(alarm.columns),
            "url": ledger.root.link(),
            # Chat services show this field, and read these three marks as markup.
            "text": html.escape(f"calibmon, {ledger.name}: {alarm.message}", quote=False),
        }
        opener.log_facts(
            {}, {key: "delivered" if _post(url, body) else f"attempt {attempts + 1} failed"}
        )


def _post(url: str, body: dict[str, Any]) -> bool:
    """The URL is often a credential, so no message repeats it."""
    try:
        status = requests.post(
            url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False
        ).status_code
    except requests.RequestException as error:
        _log.warning(
            "The webhook was not reached (%s); the next command tries again.", type(error).__name__
        )
        return False
    if status >= 300:
        _log.warning("The webhook answered %s; the next command tries again.", status)
    return status < 300
