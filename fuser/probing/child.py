"""The probe's child process. It greets, then answers each line of JSON on its input with one of its own."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from fuser.errors import FuserError
from fuser.probing.backends import Backend, open_backend
from fuser.probing.cases import Case, from_json
from fuser.probing.judging import fuses_at_load, judge, judge_layer


def serve(start: Callable[[], Backend]) -> None:
    # Runtimes print to standard output, so the answers get a copy of it and the rest goes to the errors.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(fields: dict[str, Any]) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        backend = start()
    except FuserError as error:
        answer({"error": str(error)})
        return
    answer({"version": backend.version, "device": backend.device})
    for line in sys.stdin:
        request = json.loads(line)
        if request == "fuses_at_load":
            answer({"fuses_at_load": fuses_at_load(backend)})
        else:
            case = from_json(request)
            answer(asdict(judge(backend, case) if isinstance(case, Case) else judge_layer(backend, case)))


if __name__ == "__main__":
    serve(lambda: open_backend(sys.argv[1]))
