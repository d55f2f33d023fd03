"""What the platforms do when one process fails. These read the files: no pod or unit is started."""

import configparser

import pytest
import yaml

from fabric.gateway.settings import GatewaySettings
from tests.deploy.shipped import DEPLOY


@pytest.mark.parametrize("name", ["fabric-gateway.service", "fabric-worker@.service"])
def test_a_process_killed_for_memory_does_not_stop_its_unit(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd" / name)
    assert unit["Service"]["OOMPolicy"] == "continue"


def test_queued_bodies_can_take_only_half_of_the_memory_at_which_a_gateway_is_killed():
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes/gateway.yaml").read_text()))
    [gateway] = deployment["spec"]["template"]["spec"]["containers"]
    assert not {"--processes", "--max-body", "--max-buffered"} & set(gateway["args"])
    limit = float(gateway["resources"]["limits"]["memory"].removesuffix("Gi")) * 2**30
    assert GatewaySettings().buffer_limit <= limit / 2


def test_an_engine_that_fails_a_probe_does_not_wait_for_a_drain_that_never_comes():
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes/engine.yaml").read_text()))
    [engine] = [c for c in deployment["spec"]["template"]["spec"]["containers"] if "lifecycle" in c]
    assert all(
        engine[probe]["terminationGracePeriodSeconds"] <= 10 for probe in ("startupProbe", "livenessProbe")
    )
