import sys

from tests.support import until
from tests.tracing.collector import Collector


def test_a_call_over_http_is_one_trace_from_its_caller_to_the_engine(rig):
    collector, engine = rig.own(Collector()), rig.engine()
    rig.worker(engine)
    gateway = rig.gateway(env=collector.env)
    code = "import fabric, fabric.tracing; fabric.tracing.start('user'); fabric.generate('hi', model='m')"
    user = rig.process(sys.executable, "-c", code, env=collector.env | {"FABRIC_URL": gateway.url})
    assert user.wait() == 0, user.log
    trace = engine.requests()[0].headers["traceparent"].split("-")[1]
    expected = {("user", "chat m"), ("fabric-gateway", "POST /v1/sdk/jobs"), ("fabric-gateway", "chat m")}
    until(lambda: {(span.service, span.name) for span in collector.spans(trace=trace)} == expected)
