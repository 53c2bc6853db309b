"""Real inputs for encoders: some to calibrate a peer on, and others to compare the results on."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import hub
from fuser.run.engine import Arrays

_SAMPLE_RATE = 16000
_SIDE, _CROPS = 224, 12

# Model-written. Those in even places calibrate.
SENTENCES = """\
The committee postponed its vote until the auditors had finished their report.
How do I reset the password on a router that I bought second hand?
A cold front will bring heavy rain to the western coast by Thursday evening.
She planted tomatoes, beans and basil along the south wall of the garden.
The function returns an empty list if the file contains no records.
Shares of the airline fell 7% after it warned of higher fuel costs.
Mitochondria supply most of the chemical energy that a cell needs.
The hotel was clean, but the walls were thin and we hardly slept.
Preheat the oven to 200 degrees, and roast the peppers until their skins blister.
What is the difference between a virus and a bacterium?
The treaty of 1648 ended thirty years of war in central Europe.
He scored twice in the second half, and the visitors never recovered.
Tenants must give two months' written notice before they move out.
My parcel is marked as delivered, but nothing has arrived.
cheap flights to Lisbon in March
The telescope found water vapour in the atmosphere of a distant planet.
Take one tablet twice a day with food, and do not drive if you feel drowsy.
The novel follows three sisters who inherit a failing vineyard.
An index speeds up reads, at the cost of slower writes and more disk space.
Nobody at the station could tell us when the next train would leave.
Thanks, that worked!
Interest on the loan is compounded monthly, and is due at the end of each quarter.
Wolves hunt in packs, and can travel fifty kilometres in a single night.
The orchestra opened with a quiet piece for strings and two flutes.
Why does my laptop's fan run at full speed when the lid is closed?
Voters in the northern districts turned out in far greater numbers than expected.
Every even number greater than two seems to be the sum of two primes.
The bridge will be closed to lorries while engineers replace its cables.
I would not recommend this jacket, as the zip broke within a week.
Children learn a second language most easily when they hear it every day.
The museum returned the bronze statues to the country they were taken from.
Please find attached the minutes of Monday's meeting, and the revised budget.""".splitlines()


@dataclass(frozen=True)
class Samples:
    """Each of the two sets is one batch. They are kept, so only their first use needs other packages."""

    name: str
    make: Callable[[], Arrays]

    def calibrating(self) -> Arrays:
        return {name: array[::2].copy() for name, array in self._all().items()}

    def held_out(self) -> Arrays:
        return {name: array[1::2].copy() for name, array in self._all().items()}

    def _all(self) -> Arrays:
        def write(output: Path) -> None:
            np.savez(output, allow_pickle=False, **self.make())

        with np.load(hub.cached(hub.CACHE / "samples" / f"{self.name}.npz", write)) as saved:
            return dict(saved)


def spoken(texts: Sequence[str]) -> NDArray[np.float32]:
    """Whisper's features of each text, as espeak-ng speaks it."""
    import transformers
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    if shutil.which("espeak-ng") is None:
        raise hub.MissingError("espeak-ng is not installed")
    sounds = []
    with tempfile.TemporaryDirectory() as folder:
        for text in texts:
            subprocess.run(["espeak-ng", "-v", "en-us", "-w", "said.wav", text], cwd=folder, check=True)
            rate, samples = wavfile.read(Path(folder, "said.wav"))
            sounds.append(resample_poly(samples / 2**15, _SAMPLE_RATE, rate))
    features = transformers.WhisperFeatureExtractor()(sounds, sampling_rate=_SAMPLE_RATE).input_features
    return np.asarray(features, np.float32)


def _tokens() -> Arrays:
    """The sentences, and four passages of them. MiniLM has BERT's vocabulary."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(hub.bert_tokenizer()))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([*SENTENCES, *(" ".join(SENTENCES[i::4][:5]) for i in range(4))])
    ids, mask = (
        np.array([getattr(x, part) for x in encoded], np.int64) for part in ("ids", "attention_mask")
    )
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _pixels() -> Arrays:
    """Crops of the two photographs that come with scikit-learn, scaled as ViT takes them."""
    from sklearn.datasets import load_sample_images

    rng, crops = np.random.default_rng(0), []
    for photo in load_sample_images().images:
        for top, left in rng.integers(0, np.subtract(photo.shape[:2], _SIDE), (_CROPS // 2, 2)):
            crops.append(photo[top : top + _SIDE, left : left + _SIDE].transpose(2, 0, 1))
    return {"pixel_values": np.array(crops, np.float32) / 127.5 - 1}


TEXTS = Samples("texts", _tokens)
PHOTOS = Samples("photos", _pixels)
SOUNDS = Samples("sounds", lambda: {"input_features": spoken([" ".join(SENTENCES[i::6]) for i in range(6)])})
