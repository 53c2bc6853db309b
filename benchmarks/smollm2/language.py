"""Greedy generation on one form of the model."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fuser.run.engine import Arrays, Engine, SessionSettings

Logits = NDArray[np.float32]


class LanguageModel:
    def __init__(self, path: Path, settings: SessionSettings) -> None:
        self._engine = Engine(path, settings)
        self._no_past = {
            value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
            for value in self._engine.session.get_inputs()
            if value.name.startswith("past_key_values")
        }

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], Logits]:
        """`count` greedy tokens, and the logits at every position of the prompt and of those fed back."""
        tokens: list[int] = []
        rows: list[Logits] = []
        past = self._no_past
        for _ in range(count):
            logits, past = self._step(tokens[-1:] or prompt, past)
            rows.append(logits)
            tokens.append(int(logits[-1].argmax()))
        return tokens, np.concatenate(rows)

    def _step(self, tokens: list[int], past: Arrays) -> tuple[Logits, Arrays]:
        seen = next(iter(past.values())).shape[2]
        outputs = self._engine.run(
            {
                "input_ids": np.array([tokens], np.int64),
                "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
                "position_ids": np.arange(seen, seen + len(tokens), dtype=np.int64)[None],
                **past,
            }
        )
        return outputs["logits"][0], {
            name: outputs[name.replace("past_key_values", "present")] for name in past
        }
