import json
import os
import subprocess
import sys

import pytest

IMPORT_EVERYTHING = """
import atexit, gc, importlib, json, os, pkgutil, sys
gc.disable(); atexit.register(gc.freeze)  # or it spends seconds on searching the libraries
import tnl.inference, tnl.scripts.generate, tnl.scripts.serve

for module in pkgutil.walk_packages(tnl.inference.__path__, "tnl.inference."):
    importlib.import_module(module.name)
print(json.dumps([list(sys.modules), list(os.environ)]))
"""


def test_generation_and_serving_import_no_trainer_and_leave_the_allocator_alone():
    pytest.importorskip("starlette")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    output = subprocess.check_output([sys.executable, "-c", IMPORT_EVERYTHING], env=environment)
    modules, variables = json.loads(output)
    assert {"tnl.inference.engine", "tnl.inference.server.app"} <= set(modules)
    assert "deepspeed" not in modules
    assert {name.split(".")[2] for name in modules if name.startswith("tnl.training.")} == {"huggingface"}
    assert [name for name in variables if name.endswith("ALLOC_CONF")] == []
