import inspect

import pytest

import fabric


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_all_is_what_the_package_exposes():
    exposed = {name for name in public(fabric) if not inspect.ismodule(getattr(fabric, name))}
    assert sorted(exposed) == sorted(fabric.__all__)
    assert all(getattr(fabric, name).__doc__ for name in fabric.__all__)


@pytest.mark.parametrize("name", sorted(public(fabric.AsyncClient) - {"aclose", "close"}))
def test_each_call_is_the_same_on_both_clients_and_the_module(name):
    model = getattr(fabric.AsyncClient(), name)
    for twin in getattr(fabric.Client(), name), getattr(fabric, name):
        assert inspect.signature(twin).parameters == inspect.signature(model).parameters
        assert twin.__doc__ == model.__doc__
        assert not inspect.iscoroutinefunction(twin)
