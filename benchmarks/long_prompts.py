"""The memory that a long prompt takes in a tiny decoder, where the attention and its mask are all there is.

python -m benchmarks.long_prompts
"""

import argparse
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import fuser
from benchmarks.measuring import print_table

_EXPORTS = Path(__file__).parents[1] / "onnx_models" / "layers"
_PADDING = 5


def megabytes(model: Path, tokens: int) -> int:
    """By how much one run on a left-padded prompt raises the peak of a new process."""
    session = fuser.session(model)

    def peak_after(count: int) -> int:
        places = np.arange(count)[None]
        feed = {
            "input_ids": places % 64,
            "attention_mask": np.int64(places >= _PADDING),
            "position_ids": places % 64,
        }
        for each in (each for each in session.get_inputs() if each.name not in feed):
            if len(each.shape) == 4:  # torch's dynamo exporter may write a fixed size as a name.
                feed[each.name] = np.zeros((1, int(each.shape[1]), 0, int(each.shape[3])), np.float32)
            else:
                feed[each.name] = np.array(1)
        session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before = peak_after(2 * _PADDING)
    return round((peak_after(tokens) - before) / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    exports = [_EXPORTS / f"{name}.onnx" for name in ("optimum_llama", "transformers_gemma2")]
    parser.add_argument("models", nargs="*", type=Path, default=exports)
    parser.add_argument("--tokens", nargs="+", type=int, default=[8192, 32768])
    parser.add_argument("--target", default="fuser")
    parser.add_argument("--shared-cache", action="store_true")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as pool,
    ):

        def row(model: Path) -> list[object]:
            fused = Path(folder, model.name)
            fuser.fuse(model, fused, target=options.target, shared_cache=options.shared_cache)
            return [model.stem, *(pool.submit(megabytes, fused, count).result() for count in options.tokens)]

        print_table(["MB", *(f"{count:,} tokens" for count in options.tokens)], map(row, options.models))


if __name__ == "__main__":
    main()
