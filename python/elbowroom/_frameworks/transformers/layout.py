"""The files in a Transformers or PEFT directory: which ones a save replaces, and which ones make it refuse."""

import filecmp
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from elbowroom._checkpoints.paths import first_present
from elbowroom._checkpoints.results import CheckpointError, listed
from elbowroom._frameworks.peft import ADAPTER_CONFIG, ADAPTER_FILES

# Where loaders look for weights, in their order of preference.
MODEL_FILES = [f"{name}{index}" for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
WEIGHT_FILES = MODEL_FILES + ADAPTER_FILES
# The files in which a Trainer keeps its training state, by the key that they get in a checkpoint.
STATE_FILES = {"optimizer": "optimizer.pt", "scheduler": "scheduler.pt"}

# None of these matches a variant, such as model.fp16.safetensors.
_SAFETENSORS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json")
_PICKLED = re.compile(r"pytorch_model(-\d{5}-of-\d{5})?\.bin|pytorch_model\.bin\.index\.json")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler)\.pt|optimizer\.bin|rng_state(_\d+)?\.pth")
_TRAINER_STATE = "trainer_state.json"
# What a tokenizer would read on top of its own files. Vocabularies are read only by the tokenizer that wrote them.
_TOKENIZER_EXTRAS = ["tokenizer.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"]


def entry_points_last(names: Iterable[Path]) -> list[Path]:
    """Sorted so that each loader's first file comes after all the others that it reads."""
    last = [*WEIGHT_FILES, ADAPTER_CONFIG, _TRAINER_STATE]
    return sorted(names, key=lambda name: (last.index(name.name) if name.name in last else -1, name))


def stale_files(target: Path, new: Path) -> list[Path]:
    """The files in `target` of the kinds that `new` has, which would otherwise be read together with the new ones."""
    stale = []
    if first_present(new, MODEL_FILES):
        stale += _matching(target, _SAFETENSORS)
        if not (new / "model.safetensors").exists():  # Every loader prefers that file, but not its shards.
            stale += _matching(target, _PICKLED)
    if (new / _TRAINER_STATE).exists():
        stale += _matching(target, _TRAINING_STATE)
    if (new / "tokenizer_config.json").exists():
        stale += _TOKENIZER_EXTRAS
        stale += [str(path.relative_to(target)) for path in target.glob("additional_chat_templates/*.jinja")]
    return [Path(name) for name in stale if (target / name).is_file() and not (new / name).exists()]


def refuse_training_state(target: Path, *, is_export: bool, step: int | None) -> None:
    """Refuses to write weights alone beside old training state, which would no longer match them.

    `step` is that of the Trainer being exported, which may have saved its own trainer_state.json here.
    """
    found = _matching(target, _TRAINING_STATE)
    if (target / _TRAINER_STATE).is_file():
        has_weights = first_present(target, WEIGHT_FILES)
        if found or (has_weights and (step is None or step != _step_in(target / _TRAINER_STATE))):
            found.append(_TRAINER_STATE)
    elif not is_export:
        return  # No Trainer wrote these. The program saves its model and its optimizer in separate calls.
    if found:
        raise CheckpointError(
            f"{target} is a training checkpoint: it holds {listed(found)}, which would not match the new weights. "
            "Nothing was changed. Write the weights to another directory, or save the Trainer to replace all of it."
        )


def refuse_other_weights(target: Path, new: Path) -> None:
    """Refuses to put a model beside a PEFT adapter, or the reverse, if a loader would then return other weights."""
    if first_present(new, MODEL_FILES):
        weights = _matching(new, _SAFETENSORS) + _matching(new, _PICKLED)
        has_adapter = (target / ADAPTER_CONFIG).is_file() and not (new / ADAPTER_CONFIG).exists()
        if has_adapter and filecmp.cmpfiles(target, new, weights, shallow=False)[0] != weights:
            raise CheckpointError(
                f"{target} holds an adapter, which from_pretrained would apply to the new weights. Nothing was "
                "changed. Write the model to another directory, or move the adapter away."
            )
    elif (new / _TRAINER_STATE).exists() and (base := first_present(target, MODEL_FILES)):
        raise CheckpointError(
            f"{target} holds {base.name}, which resume_from_checkpoint would load instead of this Trainer's adapter. "
            "Nothing was changed. Save the Trainer to a directory of its own."
        )


def _matching(directory: Path, pattern: re.Pattern[str]) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []
    return sorted(name for name in names if pattern.fullmatch(name) and (directory / name).is_file())


def _step_in(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())["global_step"]
    except (KeyError, TypeError, ValueError):
        return None
