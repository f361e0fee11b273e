import pytest


@pytest.fixture(autouse=True)
def _tested(request):
    if "box" in request.fixturenames and not request.config.getoption("--gpu"):
        from harness.tested import store_pass

        box = request.getfixturevalue("box")
        box.is_tested, start = True, box.start

        def first_start(*command, **keywords):
            box.start = start
            if box.is_tested and (folder := box.machine.env.get("GPUQUOTA_STATE_DIR")):
                store_pass(box.machine, folder)
            return start(*command, **keywords)

        box.start = first_start
