"""Transformers pipelines for text and image classification."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from ..answers import NoScores
from ..correction import Array, Correction
from .base import Flavour, Scored

_COUNTED_TEXTS = 1024  # at once, which bounds the memory of their tokens


class Transformers(Flavour):
    is_network = True
    batch_rows = 32

    def inspect(self) -> None:
        config, kind = self.raw.model.config, type(self.raw).__name__
        if kind not in ("TextClassificationPipeline", "ImageClassificationPipeline"):
            raise NoScores(
                f"The pipeline's task {self.raw.task!r} is not text or image classification."
            )
        if config.problem_type in ("multi_label_classification", "regression"):
            raise NoScores(
                f"The model's problem type is {config.problem_type!r}, not one label a row."
            )
        self.takes_images = kind == "ImageClassificationPipeline"
        names = [config.id2label[index] for index in range(config.num_labels)]
        # ImageNet has two classes called crane.
        counts = Counter(names)
        self._names = [n if counts[n] == 1 else f"{n} ({index})" for index, n in enumerate(names)]
        self._lock = threading.Lock()

    def prepare(self, data: Any) -> list[Any]:
        if isinstance(data, pd.DataFrame) and {"text", "text_pair"} <= set(data.columns):
            return data[["text", "text_pair"]].fillna("").to_dict("records")
        if isinstance(data, pd.DataFrame):
            if data.shape[1] != 1:
                raise NoScores(
                    f"The pipeline takes one column, not {list(data.columns)}. Name it in "
                    "`features`."
                )
            return data.iloc[:, 0].fillna("").tolist()
        return [data] if isinstance(data, str | dict) else list(data)

    def score(self, data: Any, hidden: bool = False) -> Scored:
        logits, layers = [], []

        def keep(inputs: dict[str, Any], out: Any) -> None:
            logits.append(out.logits.float().cpu())
            if hidden:
                layers.append(self._pooled(out.hidden_states, inputs.get("attention_mask")).cpu())

        can_pad = self.takes_images or self.raw.tokenizer.pad_token is not None
        options = {} if self.takes_images else {"truncation": True}
        rows = self.prepare(data)
        with self._watching(keep, {"output_hidden_states": True} if hidden else {}):
            is_padded = can_pad and not self.takes_images and len(rows) > self.batch_rows
            order = self._longest_first(rows) if is_padded else np.arange(len(rows))
            in_order = [rows[index] for index in order]
            self.raw(in_order, batch_size=self.batch_rows if can_pad else 1, **options)
        back = np.argsort(order)
        features = np.concatenate(layers)[back] if layers else None
        return Scored(np.concatenate(logits)[back], "logits", self._names, features)

    def _longest_first(self, texts: list[Any]) -> Array:
        """A batch is padded to its longest text, so texts of like length go together.

        A batch that does not fit in memory then fails at once.
        """
        lengths: list[int] = []
        for start in range(0, len(texts), _COUNTED_TEXTS):
            some = list(map(str, texts[start : start + _COUNTED_TEXTS]))
            lengths += map(len, self.raw.tokenizer(some, truncation=True)["input_ids"])
        return np.argsort(np.negative(lengths), kind="stable")

    def _pooled(self, states: Any, mask: Any) -> Any:
        """For text the middle layer: fine-tuning leaves little but the label in the last."""
        state = states[-1 if self.takes_images else len(states) // 2].float()
        if mask is None:
            return state.mean((2, 3)) if state.ndim == 4 else state.mean(1)
        return (state * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)

    def corrected_answer(self, data: Any, params: dict[str, Any], correction: Correction) -> Any:
        # Correcting the logits inside the pipeline leaves every form of its answer intact.
        def correct(inputs: dict[str, Any], out: Any) -> None:
            corrected = correction.in_form_of(out.logits.float().cpu().numpy())
            out["logits"] = out.logits.float().new_tensor(corrected)

        with self._watching(correct, {}):
            return self.answer(data, params)

    @contextmanager
    def _watching(
        self, on_output: Callable[[dict[str, Any], Any], None], more_inputs: dict[str, Any]
    ) -> Iterator[None]:
        network = self.raw.model
        with (
            self._lock,
            network.register_forward_pre_hook(
                lambda _, args, given: (args, given | more_inputs), with_kwargs=True
            ),
            network.register_forward_hook(
                lambda _, __, given, out: on_output(given, out), with_kwargs=True
            ),
        ):
            yield
