import subprocess
import sys

PROGRAM = """
import atexit, gc
from tnl.common.imports import without_garbage_collection

atexit.register(lambda: print(gc.get_freeze_count() > 0))
with without_garbage_collection():
    print(gc.isenabled())
print(gc.isenabled(), gc.get_freeze_count() > 0)
"""


def test_imported_objects_are_frozen_until_the_process_exits(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["False", "True True", "False"]
