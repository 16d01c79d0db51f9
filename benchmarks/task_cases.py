"""Fine-tuning all-MiniLM-L6-v2 for each task on real data: its quality, and its speed against the peers."""

from .plan import Case, Row, Side, faster, ours, peer

_SENTENCE = "Sentence Transformers"


def _case(
    recipe: str, title: str, metric: str, score: Row, other: Side, name: str = "eager Transformers"
) -> Case:
    sides = {"ours": ours("tasks:run", recipe=recipe, metric=metric), "eager": other}
    rows = faster(f"{title}, a step", 8, "eager", name=name), score
    return Case(f"task-{recipe.replace('_', '-')}", "tasks", sides, rows, gigabytes=5, prepare_seconds=60)


def _with_transformers(recipe: str, title: str, metric: str, name: str, at_least: float) -> Case:
    score = Row(f"{title}, {name}", "score", at_least=at_least)
    return _case(recipe, title, metric, score, peer("tasks:eager", recipe=recipe))


def _xquad(task: str) -> Case:
    title, recipe = f"XQuAD, {task}", f"xquad_{task}"
    score = Row(f"{title}, MRR", "score", "ours", ("eager",), _SENTENCE, "difference", at_least=-0.02)
    other = peer("tasks:sentence_transformers", recipe=recipe, seeds=3)
    return _case(recipe, title, "eval_mrr", score, other, _SENTENCE)


_MASKED = "cudnn", "efficient"
_BANKING77 = Case(
    "task-banking77",
    "tasks",
    {
        "ours": ours("tasks:run", recipe="banking77", metric="eval_accuracy", seeds=5, whole_process=True),
        "eager": peer("tasks:eager", recipe="banking77"),
        **{kernel: peer("tasks:compiled", 3, recipe="banking77", kernel=kernel) for kernel in _MASKED},
    },
    (
        Row("Banking77, the whole process", "process_seconds"),
        Row("Banking77, its 1,565 steps", "seconds"),
        faster("Banking77, a step", 1, *_MASKED),
        faster("Banking77, a step", 10, "eager", name="eager Transformers"),
        Row("Banking77, accuracy, mean of five seeds", "score", at_least=0.92),
    ),
    gigabytes=8,
    prepare_seconds=90,
)

TASK_CASES = (
    _BANKING77,
    _with_transformers("goemotions", "GoEmotions, multilabel", "eval_micro_f1", "micro F1", 0.42),
    _with_transformers("stsb", "STS-B, regress", "eval_spearman", "Spearman", 0.805),
    _with_transformers("wnut17", "WNUT-17, tag", "eval_entity_f1", "entity F1", 0.40),
    _case(
        "banking77_pairs",
        "Banking77 pairs, embed",
        "neighbours",
        Row("Banking77 pairs, nearest-neighbour accuracy", "score", at_least=0.922),
        peer("tasks:sentence_transformers", recipe="banking77_pairs"),
        _SENTENCE,
    ),
    _xquad("embed"),
    _xquad("rerank"),
)
