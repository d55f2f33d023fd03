"""Kubernetes, Compose and systemd: their own tools read the files, and the commands in them run."""

import configparser
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import PurePosixPath
from urllib.parse import urlsplit

import pytest
import trustme
import yaml

import fabric
from fabric.cli import program
from fabric.testing import read
from fabric.worker.settings import read_config
from tests.deploy.shipped import DEPLOY, get, make_secrets, manifests, output, run, tool
from tests.support.needs import needs
from tests.support.ports import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(600)  # the first run fetches the tools

FILES = PurePosixPath(re.search(r"FABRIC_FILES=(\S+)", (DEPLOY / "Dockerfile").read_text())[1])
SCRAPED = {
    (name, lookup["port"])
    for job in yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    for lookup in job["dns_sd_configs"]
    for name in lookup["names"]
}


def settings(args):
    """A command line, as the real parser reads it."""
    name, *flags = args
    return program(args).commands[name].make_context(name, flags).params


def pod(name):
    spec = manifests()["Deployment", name]["spec"]["template"]["spec"]
    return spec, {container["name"]: container for container in spec["containers"]}


@pytest.mark.skipif(sys.platform != "linux", reason="the API server runs only on Linux")
@pytest.mark.slow
def test_a_real_api_server_accepts_the_manifests(rig):
    store, peer, port = (free_port() for _ in range(3))
    etcd = f"http://127.0.0.1:{store}"
    listen = [f"--listen-client-urls={etcd}", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    rig.process(tool("etcd"), *listen, f"--advertise-client-urls={etcd}", "--unsafe-no-fsync", name="etcd")
    authority, pem = trustme.CA(key_type=trustme.KeyType.RSA), rig.folder / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(rig.folder / "ca.pem")
    (rig.folder / "tokens").write_text("test,test,1,system:masters")
    server = rig.process(
        tool("kube-apiserver"),
        *(f"--etcd-servers={etcd}", f"--secure-port={port}", "--token-auth-file=tokens"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--tls-cert-file={pem}", f"--tls-private-key-file={pem}", "--service-account-issuer=test"),
        *(f"--service-account-key-file={pem}", f"--service-account-signing-key-file={pem}"),
        name="kube-apiserver",
    )
    kubectl = [
        tool("kubectl"),
        f"--kubeconfig={os.devnull}",
        f"--server=https://127.0.0.1:{port}",
        "--token=test",
    ]
    kubectl += [f"--certificate-authority={rig.folder}/ca.pem", f"--cache-dir={rig.folder}/cache"]
    server.until(
        lambda: "Serving securely" in server.log and not run(*kubectl, "get", "--raw=/readyz").returncode
    )

    output(*kubectl, "create", "namespace", "fabric")
    output(*kubectl, "label", "namespace", "fabric", "pod-security.kubernetes.io/warn=baseline")
    built_in = [thing for (kind, _), thing in manifests().items() if kind != "ScaledObject"]
    apply = [*kubectl, "apply", "--validate=strict", "--filename=-"]
    assert output(*apply, input=yaml.safe_dump_all(built_in)).count(" created\n") == len(built_in)
    mistyped = yaml.safe_dump(manifests()["Deployment", "gateway"]).replace("readinessProbe", "readyProbe")
    assert "unknown field" in run(*apply, input=mistyped).stderr


@pytest.mark.slow
def test_the_manifests_refer_to_what_exists():
    pods = [
        thing["spec"]["template"] for thing in manifests().values() if "template" in thing.get("spec", ())
    ]
    offered = set()
    for (kind, name), service in manifests().items():
        if kind == "Service":
            [behind] = [p["spec"] for p in pods if p["metadata"]["labels"] == service["spec"]["selector"]]
            ports = {p["name"]: p["containerPort"] for c in behind["containers"] for p in c.get("ports", ())}
            offered |= {(name, ports[port["targetPort"]]) for port in service["spec"]["ports"]}
    scaler = manifests()["ScaledObject", "engine"]["spec"]
    prometheus = urlsplit(scaler["triggers"][0]["metadata"]["serverAddress"])
    assert offered >= {*SCRAPED, ("redis", 6379), (prometheus.hostname.split(".")[0], prometheus.port)}
    assert ("Deployment", scaler["scaleTargetRef"]["name"]) in manifests()
    for volume in (volume for p in pods for volume in p["spec"]["volumes"] if "configMap" in volume):
        assert ("ConfigMap", volume["configMap"]["name"]) in manifests()
    spec, containers = pod("gateway")
    [mount] = [m for m in containers["gateway"]["volumeMounts"] if FILES.is_relative_to(m["mountPath"])]
    assert {"name": mount["name"], "emptyDir": {}} in spec["volumes"]  # which every cluster can provide
    for deployment, container in (("gateway", "gateway"), ("engine", "worker")):
        spec, containers = pod(deployment)
        assert settings(containers[container]["args"])["grace"] + 10 < spec["terminationGracePeriodSeconds"]


@pytest.mark.slow
def test_the_pods_commands_pass_their_probes_and_the_engine_outlives_the_drain(rig):
    engine, metrics = rig.engine(), free_port()
    containers = pod("engine")[1] | pod("gateway")[1]

    def here(words):
        moved = {"0.0.0.0": "127.0.0.1", "http://127.0.0.1:8000": engine.url, "9100": str(metrics)}
        return [re.sub("|".join(moved), lambda found: moved[found[0]], word) for word in words]

    worker = rig.spawn(*here(containers["worker"]["args"]))
    gateway = rig.gateway(*here(containers["gateway"]["args"])[1:])
    worker.until(lambda: rig.fleet().workers)
    for name, port in (("worker", metrics), ("gateway", gateway.port)):
        for probe in (value for key, value in containers[name].items() if key.endswith("Probe")):
            assert get(f"http://127.0.0.1:{port}{probe['httpGet']['path']}")

    with fabric.Client(rig.url) as client:
        engine.inject("hold", after=1)
        job = client.submit("hi")
        until(lambda: engine.stats().held)
        hook = rig.process(*here(containers["engine"]["lifecycle"]["preStop"]["exec"]["command"]))
        worker.terminate()
        hook.until(lambda: client.workers()[0].state == "draining")
        assert hook.running
        engine.release()
        assert read(job.result().text).tokens == 16
    assert (worker.wait(), hook.wait()) == (0, 0)


@pytest.mark.slow
def test_compose_reads_its_file_and_gives_each_service_its_own_login(tmp_path):
    copy = shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("secrets"))
    urls = make_secrets(copy / "secrets")
    config = output(tool("docker-compose"), "--file", copy / "compose.yaml", "config", "--format", "json")
    services = json.loads(config)["services"]

    for volume in (volume for service in services.values() for volume in service.get("volumes", ())):
        assert volume["type"] != "bind" or os.path.exists(volume["source"])
    for name, port in (("gateway", "port"), ("worker", "metrics_port")):
        service, given = services[name], settings(services[name]["command"])
        assert service["environment"] == {"FABRIC_REDIS_URL": urls[name]}
        assert urlsplit(urls[name]).hostname in services
        assert (*service["networks"]["default"]["aliases"], given[port]) in SCRAPED
        assert service["stop_grace_period"] == "1m15s" and given["grace"] < 75
    assert any(FILES.is_relative_to(volume["target"]) for volume in services["gateway"]["volumes"])
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }


@needs("systemd-analyze")
@pytest.mark.parametrize("name", ["fabric-gateway.service", "fabric-worker@.service"])
def test_systemd_accepts_the_unit(tmp_path, name):
    text = (DEPLOY / "systemd" / name).read_text()
    installed = tmp_path / name.replace("@", "@gpus")
    installed.write_text(text.replace("/opt/fabric/bin/fabric", sys.executable))  # it must exist
    output("systemd-analyze", "verify", "--man=no", "--recursive-errors=no", installed)

    unit = configparser.ConfigParser(interpolation=None)
    unit.read_string(text)
    service = unit["Service"]
    assert settings(shlex.split(service["ExecStart"])[1:])["grace"] + 10 < int(service["TimeoutStopSec"])


def test_the_gpu_box_starts_each_engine_where_its_worker_looks():
    workers = read_config(DEPLOY / "systemd/gpus.toml", {})
    assert (
        [urlsplit(w.engine).port for w in workers]
        == [int(w.exec.split()[-1]) for w in workers]
        == [8000, 8001]
    )
