"""Our own wheel gets `opwright_ops` from the hook that other libraries use."""

import sys
from pathlib import Path


def get_build_hook() -> type:
    sys.path.insert(0, str(Path(__file__).with_name("codegen")))
    from opwright.packaging.hatch import OpwrightHook

    return OpwrightHook
