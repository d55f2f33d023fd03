"""A real Prometheus scrapes a running fabric, and answers every query that is shipped."""

import contextlib
import json
import math
from urllib.parse import urlencode

import openai
import pytest
import yaml

import fabric
from tests.deploy.shipped import DEPLOY, get, manifests, tool
from tests.support.ports import free_port
from tests.support.servers import AOF, RedisServer
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.standalone, pytest.mark.timeout(300)]

HELLO = {"model": "chat", "messages": [{"role": "user", "content": "hi"}]}


class Prometheus:
    """With the shipped configuration, but for fixed targets and a quicker clock."""

    def __init__(self, rig, ports):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "250ms"}
        for job in config["scrape_configs"]:
            del job["dns_sd_configs"]
            job["static_configs"] = [{"targets": [f"127.0.0.1:{ports[job['job_name']]}"]}]
        [name] = config["rule_files"]
        rules = yaml.safe_load((DEPLOY / "prometheus" / name).read_text())
        self.alerts = {rule["alert"]: rule.pop("for") for group in rules["groups"] for rule in group["rules"]}
        (rig.folder / name).write_text(yaml.safe_dump(rules))
        (rig.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{free_port()}"
        flags = ["--config.file=prometheus.yml", f"--web.listen-address={self._address}"]
        process = rig.process(tool("prometheus"), *flags, name="prometheus")
        process.until(lambda: "Server is ready" in process.log)

    def _ask(self, path):
        return json.loads(get(f"http://{self._address}/api/v1/{path}"))["data"]

    def values(self, query):
        series = self._ask(f"query?{urlencode({'query': query})}")["result"]
        return [value for one in series if math.isfinite(value := float(one["value"][1]))]

    def firing(self):
        return {a["labels"]["alertname"]: a["annotations"]["summary"] for a in self._ask("alerts")["alerts"]}


def test_the_dashboard_the_alerts_and_the_scaler_follow_a_running_fabric(rig):
    redis, engine, metrics = rig.use(RedisServer, *AOF), rig.engine(models=["chat"]), free_port()
    gateway = rig.gateway()
    prometheus = Prometheus(rig, {"fabric-gateway": gateway.port, "fabric-worker": metrics})
    worker = rig.worker(engine, "--capacity", 1, "--metrics-port", metrics, "--max-failures", 1000)
    api = rig.own(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0))
    client = rig.own(fabric.Client(rig.url))
    load = manifests()["ScaledObject", "engine"]["spec"]["triggers"][0]["metadata"]["query"]
    fired = {}

    def call(status=None):
        if status:
            engine.inject("status", status=status)
        with contextlib.suppress(openai.APIStatusError):
            list(
                api.chat.completions.create(
                    **HELLO, stream=True, extra_headers={"X-Fabric-Max-Attempts": "1"}
                )
            )

    def fires(*names, meanwhile=lambda: None):
        until(lambda: meanwhile() or prometheus.firing().keys() >= set(names))
        fired.update({name: text for name, text in prometheus.firing().items() if name in names})

    def dashboard_gaps():
        call()
        call(400)
        return [query for query in dashboard_queries() if not prometheus.values(query)]

    with contextlib.suppress(AssertionError):  # the next line says which
        until(lambda: not dashboard_gaps())
    assert dashboard_gaps() == []
    until(lambda: prometheus.values(load) == [0])
    until(lambda: not prometheus.firing())  # though half of the calls were the caller's mistakes

    fires("FabricAttemptsFailing", "FabricGatewayErrors", meanwhile=lambda: call(500))

    engine.inject("hold", after=1)
    for _ in range(6):
        client.submit("hi")
    until(lambda: prometheus.values(load) == [6] and prometheus.values("fabric_running_jobs") == [1])
    fires("FabricQueueIsLong")
    assert fired["FabricQueueIsLong"].startswith("chat has 5 jobs waiting for each slot")

    engine.kill()
    fires("FabricEngineUnhealthy")

    worker.kill()
    until(lambda: prometheus.values("sum(fabric_workers)") == [0])
    assert prometheus.values(load) == [6]  # so it scales from zero
    fires("FabricModelHasNoWorkers")

    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    fires("FabricStatusWarns")

    redis.kill()
    fires("FabricRedisUnreachable")
    assert prometheus.values(load) == []  # not 0, which would scale the pool away

    gateway.kill()
    fires("FabricGatewayDown")
    assert fired.keys() == prometheus.alerts.keys()
    assert not [text for text in fired.values() if "<no value>" in text or "error expanding" in text]


def dashboard_queries():
    """With Grafana's variables filled in."""
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    _, models = dashboard["templating"]["list"]
    metric, label = models["query"].removeprefix("label_values(").removesuffix(")").split(", ")
    yield f'{metric}{{{label}="chat"}}'
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield target["expr"].replace("$model", "chat").replace("$__rate_interval", "5m")
