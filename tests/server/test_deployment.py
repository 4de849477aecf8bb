"""The compose file and the monitoring set-up, read by the real programs. No Docker engine is needed."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import httpx
import yaml

from benchmarks.serving import free_port, serve, wait_for
from paley_server.options import flags
from paley_server.protocol import limits
from tests.server.support import ROOT, TINY, program


def services(folder, *profiles, **environment):
    shutil.copy(ROOT / "compose.yaml", folder)
    command = [program("docker-compose"), *(f"--profile={name}" for name in profiles), "config", "--format=json"]
    done = subprocess.run(command, cwd=folder, env={"PATH": os.environ["PATH"], **environment}, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)["services"]


def setup_of(service):
    return flags.read(service["command"], service["environment"])[0]


def test_by_default_one_server_runs_the_default_model(tmp_path):
    (service,) = services(tmp_path).values()
    setup = setup_of(service)
    assert (setup.engine.model, setup.http.host) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "0.0.0.0")
    assert setup.api.api_key == () and service["build"]["target"] == "cpu"
    assert setup.service.shutdown_timeout < int(service["stop_grace_period"].removesuffix("s"))
    assert re.fullmatch(r"on-failure:\d+", service["restart"])  # or a refused model would be tried for ever


def test_settings_come_from_the_environment_or_a_file_saved_on_windows(tmp_path):
    text = (ROOT / ".env.example").read_text() + "PALEY_API_KEY=key\nPALEY_PORT=9000\nPALEY_MAX_MODEL_LEN=4K\n"
    (tmp_path / ".env").write_text(text, "utf-8-sig", newline="\r\n")
    service = services(tmp_path, MODEL="org/other", HF_TOKEN="token")["paley"]
    setup, (port,) = setup_of(service), service["ports"]
    assert (setup.engine.model, setup.api.api_key, setup.engine.max_model_len) == ("org/other", ("key",), 4096)
    assert (port["published"], port["target"], setup.http.port, setup.http.host) == ("9000", 8000, 8000, "0.0.0.0")
    assert service["environment"]["HF_TOKEN"] == "token"


def test_every_profile_publishes_only_on_loopback_and_names_what_exists(tmp_path):
    everything, dockerfile = services(tmp_path, "*"), (ROOT / "docker/Dockerfile").read_text()
    assert {"gpu", "monitoring", "loadtest", "ray"} <= {
        name for s in everything.values() for name in s.get("profiles", ())
    }
    ports = [port for service in everything.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports)
    for service in everything.values():
        assert "build" not in service or f" AS {service['build']['target']}\n" in dockerfile
        for volume in service.get("volumes", ()):
            assert volume["type"] == "volume" or (ROOT / os.path.relpath(volume["source"], tmp_path)).exists()
    (job,) = yaml.safe_load((ROOT / "docker/prometheus.yaml").read_text())["scrape_configs"]
    assert {target.removesuffix(":8000") for target in job["static_configs"][0]["targets"]} <= everything.keys()


def test_the_ray_profile_serves_replicas(tmp_path):
    setup = setup_of(services(tmp_path, "ray", MODEL="org/other", REPLICAS="3")["ray-head"])
    assert (setup.engine.model, setup.service.replicas, setup.service.ray_address) == ("org/other", 3, "auto")


def test_the_retrieval_profile_serves_three_models(tmp_path):
    setup = setup_of(services(tmp_path, "retrieval", MODEL="org/chat", RERANKER="org/ranks")["paley-retrieval"])
    assert [(*model.api.served_model_name, model.engine.model) for model in setup.models] == [
        ("org/chat", "org/chat"),
        ("embedder", "sentence-transformers/all-MiniLM-L6-v2"),
        ("reranker", "org/ranks"),
    ]


def check_health(server):
    command = [sys.executable, ROOT / "docker/healthcheck.py", str(server.process.pid)]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_images_health_check_follows_the_servers_flags(tight, tmp_path):
    assert check_health(tight).returncode == 0
    os.mkfifo(tmp_path / "config.json")  # It never loads.
    with serve(tmp_path, wait=False) as server:
        wait_for(lambda: "Loading" in server.log())
        done = check_health(server)
        assert done.returncode == 1 and "loading" in done.stderr


def test_https_behind_a_proxys_prefix(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=paley"
    subprocess.run([program("openssl"), *command.split(), "-keyout", key, "-out", certificate], check=True)
    options = ["--ssl-keyfile", key, "--ssl-certfile", certificate, "--root-path=/llm", "--api-key=key"]
    with serve(TINY, *options, wait=False) as server:
        wait_for(lambda: "Ready at https://" in server.log())
        assert check_health(server).returncode == 0
        with httpx.Client(base_url=f"https://127.0.0.1:{server.port}", verify=False, trust_env=False) as http:
            for prefix in ("", "/llm"):
                assert http.get(f"{prefix}/health").status_code == 200
                assert http.get(f"{prefix}/v1/models").status_code == 401
                assert http.get(f"{prefix}/v1/models", headers={"authorization": "Bearer key"}).status_code == 200
            assert "/llm/openapi.json" in http.get("/docs", headers={"authorization": "Bearer key"}).text


def test_each_dashboard_query_has_values_in_a_real_prometheus(tight, tmp_path):
    config = yaml.safe_load((ROOT / "docker/prometheus.yaml").read_text())
    config["global"]["scrape_interval"] = "200ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{tight.port}"]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    dashboard = json.loads((ROOT / "docker/grafana/dashboards/paley.json").read_text())
    waiting = {target["expr"] for panel in dashboard["panels"] for target in panel["targets"]}
    address = f"127.0.0.1:{free_port()}"

    def has_values(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query}, trust_env=False)
        assert reply.status_code in (200, 503), reply.text
        series = reply.json()["data"]["result"] if reply.status_code == 200 else []
        return series and all(math.isfinite(float(one["value"][1])) for one in series)

    def all_answered():
        tight.complete(prompt="The", max_tokens=4, ignore_eos=True)
        with suppress(httpx.ConnectError):
            while waiting and has_values(query := min(waiting)):
                waiting.remove(query)
        return not waiting

    command = [program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            wait_for(all_answered)
        finally:
            prometheus.kill()
            print("Without values:", *waiting, sep="\n")


def test_the_page_gives_every_limit_of_a_request():
    section = (ROOT / "docs/deployment.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    given = set(re.findall(r"\d+(?:,\d{3})*", section))
    assert not [name for name, value in vars(limits).items() if name.isupper() and f"{value:,}" not in given]
