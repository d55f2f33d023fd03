"""What users' programs, scripts and dashboards name must still be there."""

import pytest

from tests.support import free_port
from tests.upgrade import surface


def test_every_python_name_attribute_and_parameter_is_kept(release):
    assert not surface.lost(release.surface["python"], surface.python_names())


def test_every_command_flag_and_variable_is_kept(release):
    assert not surface.lost(release.surface["commands"], surface.commands())


@pytest.mark.standalone
def test_every_route_and_metric_is_kept(release, site):
    key, port = site.cli("keys", "create", "any", user="gateway").strip(), free_port()
    gateway = site.gateway("--pipeline", "chain=pipelines:chain")
    engine, _ = site.workers("--metrics-port", port)
    current = surface.http(gateway.url, key, engine, f"http://127.0.0.1:{port}/metrics")
    assert not surface.lost(release.surface["http"], current)


def test_a_removal_or_a_new_required_argument_counts_as_a_loss_and_an_addition_does_not():
    released = {"f": ["0:a", "a=", "needs:a", "b="]}
    assert surface.lost(released, {"f": ["0:a", "a=", "b=", "c="], "g": ["needs:x"]}) == []
    assert surface.lost(released, {"f": ["a=", "b=", "needs:b"]}) == ["f lost 0:a", "f now needs:b"]
    assert surface.lost(released, {}) == ["f is gone"]
