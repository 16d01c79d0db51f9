"""Hopper's weight gradients in groups, and the squares that they leave for the gradients' norm."""

import numpy as np
import pytest
from support.closeness import assert_all_same_bits
from support.conformance import conform
from support.dry_device import DryBackend
from support.tiny_bert import NEWER_TYPES, gradients, random_batch, tiny_bert, tiny_config

from rawkernels._dtypes import BFLOAT16, FLOAT16
from rawkernels._records import TENSOR_ROW
from rawkernels.cuda.block import SHARED_WORKSPACE_SIZE, Block
from rawkernels.cuda.device import HOPPER
from rawkernels.cuda.linear import grad_weights_hopper as grouped
from rawkernels.cuda.linear import linear
from rawkernels.cuda.optim.tally import Tally
from rawkernels.model import Adam, Bert, BertConfig, Lamb, TrainStep, tune

RAGGED = [(8, 8), (392, 520), (776, 72), (200, 264), (64, 1032)]  # one more than a launch takes


@pytest.fixture
def hopper(cuda, monkeypatch):
    """A back end that groups gradients of any size."""
    if cuda._gpu.properties.family != HOPPER:
        pytest.skip("Only Hopper has this kernel")
    monkeypatch.setattr(grouped, "pays", lambda product: True)
    return cuda


def force(monkeypatch, backend, clusters, choose):
    monkeypatch.setattr(grouped, "best_plan", lambda *problem: choose(list(grouped.plans(*problem))))
    monkeypatch.setattr(
        backend._gpu, "properties", backend._gpu.properties._replace(multiprocessors=2 * clusters)
    )


def check(backend, dtype, shapes, tokens):
    def case(rig):
        calls = []
        for i, (rows, columns) in enumerate(shapes):
            narrow, accumulate = i % 4 > 1, i % 2 == 1
            options = {"narrow": narrow, "size": tokens**0.5, "tolerance": None if narrow else 1e-4}
            dweight = rig.gradient(f"dweight {i}", rows, columns, accumulate=accumulate, **options)
            calls.append((rig.normal(tokens, rows), rig.normal(tokens, columns), dweight, accumulate))
        with rig.row_operations(tokens, 8) as ops:
            for call in calls:
                ops.linear_grad_weight(*call)

    conform(backend, dtype, case)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("tile", grouped.TILES, ids=str)
@pytest.mark.parametrize(
    ("tokens", "clusters", "splits"), [(1, 66, 1), (700, 3, 1), (700, 5, 2), (321, 7, 6), (1100, 66, 3)]
)
def test_every_kind_of_plan(hopper, dtype, tile, tokens, clusters, splits, monkeypatch):
    monkeypatch.setattr(grouped, "TILES", [tile])
    force(monkeypatch, hopper, clusters, lambda plans: [plan for plan in plans if plan.splits <= splits][-1])
    check(hopper, dtype, RAGGED, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shapes",
    [
        [(768, 3072), (3072, 768), (768, 768), (2304, 768)],
        [(768, 1152), (2304, 768), (768, 768), (2304, 768)],
    ],
    ids=["BERT", "ModernBERT"],
)
def test_a_layer(hopper, shapes):
    check(hopper, BFLOAT16, shapes, 4100)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["bert", *NEWER_TYPES])
@pytest.mark.parametrize(("optimizer", "plan"), [(Adam, 0), (Lamb, -1)], ids=["whole", "cut"])
def test_a_step_has_the_bits_of_its_parts(hopper, model_type, optimizer, plan, monkeypatch):
    """Only `TrainStep` tallies, so this fails if anything else writes a gradient that it trusts."""
    force(monkeypatch, hopper, 66, lambda plans: plans[plan])
    counts, rest = [], Tally.rest
    monkeypatch.setattr(Tally, "rest", lambda tally: (counts.append(tally.count), rest(tally))[1])
    head = "tag" if model_type == "qwen3" else "mlm"
    ids, mask, labels = random_batch(head, lengths=(40, 33, 38, 25))
    results = []
    for whole in True, False:
        sizes = {"hidden_size": 384, "intermediate_size": 768}
        bert = tiny_bert(hopper, head, "bfloat16", model_type, **sizes)
        update = optimizer(bert.params, max_grad_norm=1e-3)
        step = TrainStep(bert, update)
        for _ in range(2):
            step(ids, mask, labels, update=False)
            step(ids, mask, labels, update=whole)
            if not whole:
                update.step()
        exact = np.sqrt(sum(np.square(each, dtype=np.float64).sum() for each in gradients(bert).values()))
        assert update.grad_norm == pytest.approx(exact, rel=1e-6)
        results.append({"norm": np.float64(update.grad_norm), **bert.state_dict()})
    assert counts
    assert_all_same_bits(*results)


@pytest.mark.gpu
def test_a_tallied_overflow_skips_the_step(hopper, monkeypatch):
    bert = tiny_bert(hopper, "mlm", "bfloat16", hidden_size=256, intermediate_size=512)
    optimizer, batch = Adam(bert.params, skip_nonfinite=True), random_batch("mlm")
    step, before = TrainStep(bert, optimizer), bert.state_dict()
    step(*batch, update=False)
    bert._network.written_once[0][-1, -1] = np.inf
    step(*batch)
    assert optimizer.skipped_steps == 1
    assert_all_same_bits(bert.state_dict(), before)


@pytest.mark.parametrize("clusters", [1, 57, 66])
@pytest.mark.parametrize("tokens", [1, 2048, 65536])
def test_plans_cover_every_pair_and_fit_the_workspace(clusters, tokens):
    shapes = (768, 1152), (2304, 768), (8, 30528)
    for plan in grouped.plans(shapes, tokens, clusters):
        rows, columns = plan.tile
        pairs = sum(len(range(0, m, 2 * rows)) * len(range(0, n, columns)) for m, n in shapes)
        assert plan.whole + plan.cut == pairs
        assert 1 <= plan.splits <= plan.steps
        assert plan.cut * plan.splits * 2 * rows * columns * 4 <= SHARED_WORKSPACE_SIZE


def test_gaps_leave_the_chunks_that_were_not_tallied(monkeypatch):
    backend, chunks = DryBackend(90, monkeypatch), np.random.default_rng(0).integers(1, 5, 600)
    arrays, rows = [backend.empty(4096 * int(count)) for count in chunks], np.zeros(600, TENSOR_ROW)
    rows["grad"], rows["size"] = [array.data.ptr for array in arrays], 4096 * chunks
    table = backend.tensor_table(rows)
    tally = Tally(table, arrays[:3] + arrays[100:])
    assert tally.places(arrays[0], 2 * chunks[0] + 1) is None, "it would outgrow the table's memory"
    assert tally.places(arrays[1][:8], 1) is None
    tallied = np.array([tally.places(array, 2) is not None for array in arrays[2::-1] + arrays[3:]])
    assert tallied.sum() == 255 and not tallied[3:100].any()

    blocks, gaps = tally.rest()
    first_blocks, skipped = np.frombuffer(gaps, np.int32).reshape(256, 2).T
    read = np.arange(blocks) + skipped[np.searchsorted(first_blocks, np.arange(blocks), "right") - 1]
    assert read.tolist() == np.flatnonzero(~np.repeat(tallied, chunks)).tolist()


class TestOnADryDevice:
    @pytest.fixture
    def launches(self, monkeypatch):
        launches, launch = [], Block.launch

        def note(block, entry, grid, *arguments, **options):
            launches.append((entry.function, grid))
            launch(block, entry, grid, *arguments, **options)

        monkeypatch.setattr(Block, "launch", note)
        return launches

    @pytest.fixture
    def bert(self, monkeypatch, tmp_path):
        backend = DryBackend(90, monkeypatch)
        backend._gpu.choices.path, backend._gpu.choices.kernels = tmp_path / "products.json", {}
        return Bert(BertConfig(100, num_hidden_layers=1), "tag", num_labels=2, backend=backend, dtype="bf16")

    def step(self, bert, **hooks):
        ids = np.ones((32, 512), np.int32)
        TrainStep(bert, Adam(bert.params, max_grad_norm=1.0), **hooks)(ids, None, ids)

    @pytest.mark.parametrize("hook", ["on_gradients", "before_update"])
    def test_a_hook_makes_the_norm_read_everything(self, bert, launches, hook):
        self.step(bert)
        without = dict(launches)["sum_squares"]
        self.step(bert, **{hook: lambda *_: None})
        assert dict(launches)["sum_squares"] - without == 12 * 768 * 768 // 4096

    def test_a_pinned_product_leaves_its_group_until_it_is_tuned(self, bert, launches):
        backend, product = bert.backend, "grad_weight 768x768x16384 bfloat16>float32"
        self.step(bert)
        grouped_all = dict(launches)["sum_squares"]
        backend.pin_product(product, "cublaslt:0")
        self.step(bert)
        assert dict(launches)["sum_squares"] - grouped_all == 768 * 768 // 4096
        x = backend.empty((16384, 768), BFLOAT16)
        scratch = backend.empty(2 * SHARED_WORKSPACE_SIZE, np.uint8)
        with backend._gpu.observed(tuning={}), backend.operations(scratch) as ops:
            for _ in range(3):
                ops.linear_grad_weight(x, x, backend.empty((768, 768)), False)
        assert backend.product_kernels() == {}

    def test_tuning_a_head_leaves_the_layers_gradients_of_its_shape_grouped(self, bert, monkeypatch):
        def choose_untimed(device, product):
            device.tuning[str(product)] = {"cublaslt:0": 1.0}
            device.choose(str(product), "cublaslt:0")

        monkeypatch.setattr(linear, "tune", choose_untimed)
        sizes = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 1152}
        config = tiny_config("modernbert", **sizes)
        model = Bert(config, "tag", num_labels=2, backend=bert.backend, dtype="bf16")
        tuning = tune(model, 256, 16)
        assert "grad_input 4096x768x768 bfloat16" in tuning.chosen
        assert "grad_weight 768x768x4096 bfloat16>float32" not in bert.backend.product_kernels()
        assert tuning.times.keys() == tuning.chosen.keys()

    def test_a_tally_follows_a_change_of_the_frozen_weights(self, bert, launches):
        ids, step = np.ones((32, 512), np.int32), TrainStep(bert, Adam(bert.params, max_grad_norm=1.0))

        def chunks_read():
            step(ids, None, ids)
            return dict(launches)["sum_squares"]

        at_first = chunks_read()
        bert.freeze("layers.0.inter_w")
        assert chunks_read() == at_first
        bert.freeze("layers.0.output_w")  # two are too few for a group
        assert chunks_read() - at_first == 4 * 768 * 768 // 4096
        bert.unfreeze()
        assert chunks_read() == at_first
