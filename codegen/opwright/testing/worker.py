"""The process that runs the checks of `opwright test`. It answers each with one line of JSON."""

import json
import os
import pickle
import sys
from dataclasses import astuple

from opwright.errors import OpwrightError
from opwright.testing.session import Session

if __name__ == "__main__":
    project, planned = pickle.load(sys.stdin.buffer)
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers:
        try:
            session = Session(project)
            session.compile_for(planned)
        except OpwrightError as error:
            sys.exit(f"error: {error}")
        print("ready", file=answers)
        for check in planned:
            print(json.dumps(astuple(session.run(check))), file=answers)
