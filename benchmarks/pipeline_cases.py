"""What users wait for: from strings to vectors or ranks, and a whole `train` command."""

from .plan import Case, Row, Side, faster, ours, peer

_SENTENCE = "Sentence Transformers"
_TEXTS = {"short": "short texts", "paragraphs": "paragraphs"}
#: It needs `--before`.
TRAIN_PROCESS = "train-process"


def _case(name: str, function: str, work: str, target: float, against: str, **arguments: str) -> Case:
    sides = {
        "ours": ours(f"pipeline:{function}", **arguments),
        "peer": peer(f"sentence:{function}", cores=1, **arguments),
    }
    return Case(name, "pipeline", sides, (faster(work, target, "peer", name=against),), gigabytes=6)


def _embed(texts: str, dtype: str, target: float) -> Case:
    short, how = ("fp16", "at its best batch size") if dtype == "float16" else ("default", "by default")
    work = f"Embedding {_TEXTS[texts]}, {short}"
    return _case(
        f"embed-{texts}-{short}", "embed", work, target, f"{_SENTENCE} {how}", texts=texts, dtype=dtype
    )


def _tenfold(work: str, fact: str, at_most: float) -> Row:
    return Row(work, fact, "ours", ("tenth",), "a tenth of them", "ratio", at_most=at_most)


def _process(cache: str, fact: str) -> Row:
    work = f"Banking77, the whole process with {cache} kernel cache"
    return Row(work, fact, "ours", ("before",), "the older checkout", "ratio", at_most=0.6)


PIPELINE_CASES = (
    _embed("short", "float16", 10),
    _embed("paragraphs", "float16", 7),
    _embed("short", "float32", 8),
    _embed("paragraphs", "float32", 3),
    _case("embed-query", "query", "Embedding one query, fp16", 10, _SENTENCE),
    _case("rank", "rank", "Ranking 100 paragraphs, fp16", 4, "CrossEncoder at its best batch size"),
    Case(
        "embed-file",
        "pipeline",
        {"ours": ours("pipeline:to_file", count=300_000), "tenth": ours("pipeline:to_file", count=30_000)},
        (
            _tenfold("Embedding 300,000 texts to a file", "seconds", 10.5),
            _tenfold("Its memory", "peak_gb", 1.2),
        ),
        gigabytes=3,
    ),
    Case(
        TRAIN_PROCESS,
        "start",
        {
            "ours": ours("process:train"),
            "before": Side(ours("process:train").function, {"older": True}, True),
        },
        (_process("a warm", "warm_seconds"), _process("an empty", "cold_seconds")),
        gigabytes=4,
    ),
)
