"""Several replicas on PostgreSQL, behind nginx with TLS and a path prefix."""

import re
import shutil
import ssl
import subprocess

import httpx
import pytest
from conftest import require
from rig import Server, free_port, start_tasks, until
from test_faults import recover_and_finish
from test_security import certificate

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  upstream rankwatch {{ {servers} }}
  server {{
    listen 127.0.0.1:{port} ssl; ssl_certificate {cert}; ssl_certificate_key {key};
    include {location};
  }}
}}
"""


@pytest.fixture
def cluster(rig, receiver, postgres, pytestconfig):
    nginx, port, db = require(shutil.which("nginx"), "nginx"), free_port(), postgres.new_database()
    public, (cert, key) = f"https://127.0.0.1:{port}/rankwatch", certificate(rig.folder)
    replicas = [
        Server(rig, "--public-url", public, db=db, token="shared", receiver=receiver)
        for _ in range(2)
    ]
    servers = " ".join(f"server 127.0.0.1:{replica.port};" for replica in replicas)
    location = pytestconfig.rootpath / "deploy/nginx-location.conf"
    (rig.folder / "nginx.conf").write_text(
        NGINX.format(servers=servers, port=port, cert=cert, key=key, location=location)
    )
    rig.start([nginx, "-p", rig.folder, "-c", "nginx.conf", "-e", "stderr"])
    for replica in replicas:
        replica.env = {
            "RANKWATCH_TOKEN": "shared",
            "RANKWATCH_SERVER": public,
            "SSL_CERT_FILE": str(cert),
        }
    until(
        lambda: (
            subprocess.run(
                [*rig.processes[0].args[:1], "status"],
                env=rig.environment | replicas[0].env,
                capture_output=True,
            ).returncode
            == 0
        )
    )
    return public, cert, replicas


def test_replica_killed_during_a_hang_is_taken_over_with_one_incident_and_one_alert(
    rig, cluster, name
):
    public, cert, replicas = cluster
    tasks = start_tasks(rig, replicas[0], name, "hangs.py on_cue")
    job = replicas[0].job(name, "running")
    (rig.folder / "hang").touch()
    incident = replicas[0].alert(name)
    assert incident["url"].startswith(f"{public}/incidents/")
    until(lambda: replicas[0].get("/deliveries", state="sent")["items"])
    for replica in replicas:
        assert replica.http.post(f"/api/v1/jobs/{job['id']}/dumps").json()["answered"] == 2
        assert "culprit" in replica.http.get(f"/jobs/{job['id']}").text

    with httpx.Client(
        verify=ssl.create_default_context(cafile=cert), trust_env=False, follow_redirects=True
    ) as browser:
        answer = browser.post(
            f"{public}/login", data={"token": "shared"}, headers={"sec-fetch-site": "same-origin"}
        )
        assert re.search(
            "Path=/rankwatch; SameSite=lax; Secure", answer.history[0].headers["set-cookie"]
        )
        for path in re.findall(r'(?:href|src)="(/[^"]*)"', browser.get(incident["url"]).text):
            assert browser.get(httpx.URL(public).join(path)).status_code == 200, path

    owner, other = sorted(
        replicas, key=lambda replica: -replica.http.get("/healthz").json()["jobs"]
    )
    assert other.http.get("/healthz").json()["jobs"] == 0
    owner.kill()
    until(lambda: "rankwatch_diagnoses_total 0.0" not in other.http.get("/metrics").text)
    assert other.job(name)["incident_id"] == incident["id"]
    recover_and_finish(rig, other, name, tasks)
