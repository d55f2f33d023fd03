"""What the platforms do when one process fails. These read the files: no pod or unit is started."""

import configparser

import pytest
import yaml

from tests.deploy.shipped import DEPLOY


@pytest.mark.parametrize("name", ["fabric-gateway.service", "fabric-worker@.service"])
def test_a_process_killed_for_memory_does_not_stop_its_unit(name):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "systemd" / name)
    assert unit["Service"]["OOMPolicy"] == "continue"


def test_an_engine_that_fails_a_probe_does_not_wait_for_a_drain_that_never_comes():
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes/engine.yaml").read_text()))
    [engine] = [c for c in deployment["spec"]["template"]["spec"]["containers"] if "lifecycle" in c]
    assert all(
        engine[probe]["terminationGracePeriodSeconds"] <= 10 for probe in ("startupProbe", "livenessProbe")
    )
