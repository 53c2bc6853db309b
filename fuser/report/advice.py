"""What to do with a result: how to run it, and the one step that would improve it most."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

from fuser.report import grouping, loss
from fuser.results.report import FolderReport, Report, Suggestion

_GENAI, _AUDIO, _SENTENCES = "genai_config.json", "audio_processor_config.json", "modules.json"
_IN_FAST = {
    "--quantize int8": "",
    "--accuracy int8": "",
    "--shared-cache": "lets a cache stay in place",
    "--skip-padding": "skips padding",
    "--target fuser": "uses our kernels, unless you give --target",
}
_SMALLER = 5.3
"""Bits a weight, at which a calibrated decoder loses little."""


class Way(NamedTuple):
    label: str
    line: str
    is_code: bool = True


class NextStep(NamedTuple):
    action: str
    reason: str


def ways_to_run(report: Report | FolderReport) -> list[Way]:
    """The likeliest first. They are for the largest model, and of those with our operators if any has."""
    models = grouping.models(report)
    model = max(models, key=lambda each: (bool(each.library), each.bytes_after), default=None)
    if model is None or not model.output or not report.output:
        return []
    copied = report.copied if isinstance(report, FolderReport) else ()
    copies, path = {PurePath(report.output, name) for name in copied}, PurePath(model.output)
    home, ways = min((x.parent for x in copies if x.name == _GENAI), default=None), []
    if home is not None:
        ways.append(Way("genai", f"model = onnxruntime_genai.Model({_quoted(home)})"))
    if model.library:
        library = PurePath(model.library)
        library = beside if (beside := path.with_name(library.name)) in copies else library
        ways.append(Way("Python", f"session = fuser.session({_quoted(path)})"))
        ways.append(Way("or", f"options.register_custom_ops_library({_quoted(library)})"))
        ways.append(Way("", "it needs that library, which Node and browsers cannot load", False))
    elif model.target in ("onnxruntime", "fuser"):
        ways.append(Way("Python", f"session = onnxruntime.InferenceSession({_quoted(path)})"))
    names = {each.name for each in copies}
    if home is not None:
        ways.append(
            Way("recipe", f"examples/{'transcribe' if _AUDIO in names else 'generate'}_with_genai.py")
        )
        return ways
    if any(each.shared_cache for each in models):
        ways.append(Way("cache", "bind one buffer as each past and its present: docs/guide/decode.md", False))
    files = [PurePath(each.output or "").relative_to(report.output).as_posix() for each in models]
    is_built = _SENTENCES in names and files == ["model.onnx"]  # sentence-transformers exports to onnx/
    if is_built or (report.source or "").startswith("hf:"):
        # The other recipes need optimum, which the extra for checkpoints rules out.
        ways.append(Way("recipes", "docs/guide/checkpoints.md"))
    elif all(any(part in name for name in files) for part in ("encoder", "decoder")):
        ways.append(Way("recipes", "docs/guide/translate.md"))
    elif _SENTENCES in names:
        ways.append(Way("recipe", "examples/embed_with_sentence_transformers.py"))
    return ways


def _quoted(path: PurePath) -> str:
    return json.dumps(path.as_posix(), ensure_ascii=False)


def next_step(report: Report | FolderReport) -> NextStep:
    models = sorted(grouping.models(report), key=lambda each: -each.bytes_after)
    offered = [each for model in models for each in model.suggestions]
    return next(_steps(report, models, offered))


def _steps(
    report: Report | FolderReport, models: list[Report], offered: list[Suggestion]
) -> Iterator[NextStep]:
    """Quality comes before speed, and speed before size."""
    whole = grouping.total(report)
    yield from (_offer(each) for each in offered if each.options == "--freeze-initializers")
    plain = (x for model in models if not model.calibration for x in loss.quantized(model))
    has_file = any(model.calibration in ("text", "inputs") for model in models)
    if not has_file and any((weight.bits or 8) < 8 for weight in plain):
        yield NextStep(
            "add --calibrate FILE",
            "Rounding loses less when it sees samples of your own: a page of text in FILE.txt, or the "
            "model's inputs in FILE.npz.",
        )
    average, found = loss.average_bits(loss.quantized(whole)), loss.worst(report)
    if found and loss.grade(found[2]) == "large" and average < 7:
        yield NextStep(_in_bits(whole, round(average + 1, 1)), "It is larger, and should lose much less.")
    if not whole.fast:
        yield from _fast(whole, offered)
    yield from (_offer(each) for each in offered if each.options == "--genai")
    names = {PurePath(name).name for name in report.copied} if isinstance(report, FolderReport) else set()
    if len(models) == 1 and models[0].shared_cache:
        is_settled = _GENAI in names or any(note.startswith("--genai") for note in report.notes)
        if not is_settled and {"config.json", "tokenizer.json"} <= names:
            yield NextStep(
                "add --genai", "onnxruntime-genai then runs the folder, and keeps its cache for you."
            )
    is_decoder = any(x.loss and x.loss.samples == "self" for x in models)
    if is_decoder and whole.quantize == "int8" and whole.library:
        yield NextStep(
            _in_bits(whole, _SMALLER),
            "The weights shrink by a third, so tokens come faster, at some more loss. It takes minutes.",
        )
    if whole.fast and _GENAI in names and any(x.options == "--cache-type float16" for x in offered):
        yield NextStep(
            "add --genai",
            "With it, --fast also makes the cache float16 and keeps only the last logits, which speeds up "
            "long texts.",
        )
    # What was given stays as it is, and --fast has taken all of its own that apply.
    yield from (_offer(x) for x in offered if not (whole.fast and _flags(x) & _IN_FAST.keys()))
    if report.output:
        yield NextStep("time it with onnx-fuser bench", "That compares its speed with the original's.")
    yield NextStep("give an output after the input", "This run only reported.")


def _fast(whole: Report, offered: list[Suggestion]) -> Iterator[NextStep]:
    """Not for the target alone, which may have been typed, and would then override it."""
    flags = {flag for each in offered for flag in _flags(each) if flag in _IN_FAST}
    if whole.accuracy:
        flags.discard("--accuracy int8")
    if flags - {"--target fuser"}:
        added = {"float weights": not (whole.quantize or whole.bits), "activations": not whole.accuracy}
        rounded = [part for part, is_added in added.items() if is_added]
        does = [f"rounds {' and '.join(rounded)} to 8 bits, at a small loss"] * bool(rounded)
        does += [words for flag, words in _IN_FAST.items() if words and flag in flags]
        plain = "Fusing alone gains little on a float model. " * (not whole.weights)
        yield NextStep("add --fast", f"{plain}--fast {'; '.join(does)}.")


def _flags(suggestion: Suggestion) -> set[str]:
    return {f"--{flag.strip()}" for flag in suggestion.options.split("--")[1:]}


def _offer(suggestion: Suggestion) -> NextStep:
    return NextStep(f"add {suggestion.options}", f"Faster for {suggestion.workload}; {suggestion.caveat}.")


def _in_bits(whole: Report, bits: float) -> str:
    """`--bits` overrides the width of `--fast`, and is refused beside a `--quantize` that was typed."""
    is_typed = whole.quantize and f"--quantize {whole.quantize}" not in whole.fast
    return f"try --bits {bits:g}" + f" in place of --quantize {whole.quantize}" * bool(is_typed)
