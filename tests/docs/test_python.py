"""Each page's Python blocks run in order, as one program.

They get a fabric with a simulated chat model "m" and embedding model "e". A page that names a gateway's
default address gets a gateway too, on another port.
"""

import re
import sys

import pytest

from tests.docs.pages import MANUAL

GATEWAY = re.compile(r"http://(127\.0\.0\.1|localhost):8080")


@pytest.mark.parametrize("page", [page for page in MANUAL if page.program()], ids=str)
def test_the_python_runs(rig, page):
    rig.worker(rig.engine(models=["m", "e"]))
    program, script = page.program(), rig.folder / f"{page.path.stem}_md.py"
    script.write_text(GATEWAY.sub(rig.gateway().url, program) if GATEWAY.search(program) else program)
    reader = rig.process(sys.executable, script, name="page", env={"FABRIC_REDIS_URL": rig.url})
    assert reader.wait() == 0, reader.log[-3000:]
    assert "Traceback" not in reader.log
