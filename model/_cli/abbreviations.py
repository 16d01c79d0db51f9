"""argparse takes any unambiguous start of a flag. Those that the first release took keep their meaning."""

from collections.abc import Sequence

_READING = "text-column pair-column header encoding max-length backend quiet batch-size dtype out overwrite"
_SIZING = "model task batch-size seq-length backend dtype"
_FIRST_FLAGS = {
    "train": f"{_READING} task eval held-out label-column mask-rate model config tokenizer vocab-size dropout"
    " epochs max-steps accumulate optimizer lr warmup decay weight-decay max-grad-norm seed resume save-every"
    " eval-every cache-dir",
    "predict": _READING,
    "embed": _READING,
    "evaluate": "label-column",  # --label is short for it here as in train
    "profile": _SIZING,
    "tune": f"{_SIZING} list pin unpin",
}


def spelled_out(words: Sequence[str]) -> list[str]:
    flags = [f"--{name}" for name in _FIRST_FLAGS.get(words[0], "").split()] if words else []
    result = list(words)
    for place, word in enumerate(words):
        if word == "--":
            break
        start, equals, value = word.partition("=")
        matches = [flag for flag in flags if flag.startswith(start)] if start.startswith("--") else []
        if len(matches) == 1 and not "--help".startswith(start):
            result[place] = matches[0] + equals + value
    return result
