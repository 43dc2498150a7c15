"""One rank of a test's job: makes the call in the given folder, and leaves its result there."""

import os
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    function, arguments = pickle.loads((folder / "call").read_bytes())
    result = folder / os.environ["RANK"]
    result.write_bytes(pickle.dumps(function(*arguments)))
