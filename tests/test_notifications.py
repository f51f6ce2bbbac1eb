"""Incidents as chat services, pagers and mailboxes get them. Each is a local server."""

import email
import email.policy
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

import pytest
import requests

import calibmon
from support import scored

SECRET = "s3cretS3cretS3cret000000"
URLS = {
    "hooks.slack.com": f"https://hooks.slack.com/services/T0000000/B0000000/{SECRET}",
    "discord.com": f"https://discord.com/api/webhooks/123456/{SECRET}",
    "prod-1.westus.logic.azure.com": (
        "https://prod-1.westus.logic.azure.com:443/workflows/abc123/triggers/manual/paths/invoke"
        f"?api-version=2016-06-01&sp=%2Ftriggers%2Fmanual%2Frun&sv=1.0&sig={SECRET}"
    ),
    "events.pagerduty.com": f"pagerduty://{SECRET}@{SECRET}",
}


@pytest.fixture
def posts(monkeypatch):
    """Every request goes to one local server, which notes the host that it was meant for."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path[1:], json.loads(body)))
            self.send_response(202 if "pagerduty" in self.path else 200)
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    send = requests.adapters.HTTPAdapter.send
    with HTTPServer(("127.0.0.1", 0), Handler) as server:

        def send_here(adapter, request, **options):
            request.url = f"http://127.0.0.1:{server.server_port}/{urlsplit(request.url).hostname}"
            return send(adapter, request, **options | {"proxies": {}})

        monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_here)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield received
        server.shutdown()


@pytest.fixture
def mailbox():
    mails = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 here\r\n")
            while line := self.rfile.readline().upper():
                if line.startswith(b"DATA"):
                    self.wfile.write(b"354 go on\r\n")
                    content = b"".join(iter(self.rfile.readline, b".\r\n"))
                    mails.append(email.message_from_bytes(content, policy=email.policy.default))
                self.wfile.write(b"221 bye\r\n" if line.startswith(b"QUIT") else b"250 ok\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_address[1]
        yield f"mailto://127.0.0.1:{port}?from=calibmon@example.org&to=team@example.org", mails
        server.shutdown()


def test_each_service_hears_once_that_an_incident_opens_and_that_it_clears(
    saved, posts, mailbox, tmp_path, caplog
):
    address, mails = mailbox
    webhook = " ".join([*URLS.values(), address, "https://example.org/notify/own"])
    monitor, name = saved(webhook=webhook), "<!channel> @everyone [a](b) <b>"
    results = [
        monitor.watch(scored(3000, seed, intercept=shift), f"{name}{seed}")[0]
        for seed, shift in enumerate([0, 1, 1, 0, 0, 0], start=2)
    ]
    assert not monitor.status().alarms
    by_host = {host: [body for own, body in posts if own == host] for host, _ in posts}
    # The alarm of accuracy shares the step of that of calibration, and so its incident.
    assert [alarm.kind for alarm in results[1].alarms] == ["calibration", "performance"]
    assert [own["kind"] for own in by_host.pop("example.org")] == ["calibration"]
    assert by_host.keys() == URLS.keys()
    trigger, resolve = by_host.pop("events.pagerduty.com")
    assert (trigger["event_action"], resolve["event_action"]) == ("trigger", "resolve")
    assert trigger["dedup_key"] == resolve["dedup_key"]
    assert "dashboard.html" in trigger["payload"]["summary"]
    texts = [[json.dumps(body) for body in bodies] for bodies in by_host.values()]
    texts.append([f"{mail['Subject']} {mail.get_body().get_content()}" for mail in mails])
    for opened, cleared in texts:
        assert "under-predicts" in opened and "dashboard.html" in opened
        assert "has cleared" in cleared and "dashboard.html" in cleared
        assert not any(mark in opened for mark in ("<!channel>", "@everyone", "[a]", "<b>"))
    assert SECRET not in caplog.text
    assert not any(SECRET.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_a_mistyped_url_is_refused_at_once_and_not_repeated(saved):
    saved()
    with pytest.raises(calibmon.CalibmonError, match="neither an https") as error:
        calibmon.Monitor("saved", webhook=f"slak://{SECRET}")
    assert SECRET not in str(error.value)
