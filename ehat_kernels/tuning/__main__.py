"""`python -m ehat_kernels.tuning SECONDS [FILE]` tunes, and ends by printing a line of JSON."""

import json
import sys
import time
from importlib.util import find_spec
from pathlib import Path


def tune(limit_s: float, path: Path | None = None) -> dict[str, object]:
    """The summary of the results, or an "error", or both."""
    deadline = time.monotonic() + limit_s
    if find_spec("triton") is None:
        return {"error": "it needs: pip install triton"}
    from . import worker
    from .journal import supervise
    from .results import TuningResults

    results, ending = None, dict[str, object]()
    try:
        for result in supervise(worker.tune, deadline):
            if isinstance(result, worker.Unavailable):
                ending = {"error": result.reason}
            elif isinstance(result, worker.Start):
                results = results or TuningResults(result, path)
            elif results is not None:
                results.add(result)
    except TimeoutError:
        ending = {} if results else {"error": "its time was up before it had found the card"}
    except OSError as error:
        ending = {"error": str(error)}
    return (results.summary() if results else {}) | ending


def main(limit_s: str, path: str | None = None) -> None:
    print(json.dumps(tune(float(limit_s), None if path is None else Path(path))), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:  # what was finished has been stored
        sys.exit(130)
