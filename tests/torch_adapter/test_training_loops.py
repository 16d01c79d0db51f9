"""FusedAdam in other libraries' loops, with mixed precision and clipping, against torch.optim.AdamW."""

import functools

import pytest
import torch
from support.packages import needs
from support.torch_tensors import assert_tensors_close
from support.unit_parameters import assert_all, ones

from rawkernels.model.torch import FusedAdam, FusedLamb

# With so large an eps a step follows the gradient's size, so wrong clipping or scaling shows.
SETTINGS = {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}
MAX_NORM, STEPS, OVERFLOWING = 0.5, 4, 1


class Regression(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 1)

    def forward(self, x):
        return {"loss": (super().forward(x).float() - 3).square().mean()}


def batches(precision):
    """In fp16, the gradients of one overflow."""
    x = torch.randn(STEPS, 2, 4, generator=torch.Generator().manual_seed(1))
    x[OVERFLOWING] *= 1000 if precision == "fp16" else 1
    return list(x)


def new_scaler(device):
    return torch.amp.GradScaler(device.type, init_scale=256)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def with_lightning(device, kind, precision, folder):
    lightning = needs("lightning.pytorch")

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return self.model(x)["loss"]

        def configure_optimizers(self):
            return kind(self.parameters(), **SETTINGS)

    module = Module()
    module.model = Regression()
    mode, scaler = ("16-mixed", new_scaler(device)) if precision == "fp16" else ("bf16-mixed", None)
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        plugins=lightning.plugins.MixedPrecision(mode, device.type, scaler),
        gradient_clip_val=MAX_NORM,
        max_epochs=1,
        barebones=True,
        default_root_dir=folder,
    )
    trainer.fit(module, torch.utils.data.DataLoader(batches(precision), batch_size=None))
    return module.model, trainer.optimizers[0], None


def scale_losses(accelerator, device, precision):
    """Accelerate makes no scaler on a CPU, where PyTorch's works all the same."""
    if precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, new_scaler(device)


def with_accelerate(device, kind, precision, folder):
    accelerator = needs("accelerate").Accelerator(cpu=device.type == "cpu", mixed_precision=precision)
    scale_losses(accelerator, device, precision)
    model = Regression()
    optimizer = kind(model.parameters(), **SETTINGS)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, decay(optimizer))
    for x in batches(precision):
        optimizer.zero_grad()
        accelerator.backward(model(x.to(device))["loss"])
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        schedule.step()
    return model, optimizer, schedule


def with_trainer(device, kind, precision, folder):
    transformers, model = needs("transformers"), Regression().to(device)
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device.type == "cpu",
        num_train_epochs=1,
        per_device_train_batch_size=1,
        max_grad_norm=MAX_NORM,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **{precision: True},
    )
    optimizer = kind(model.parameters(), **SETTINGS)
    schedule, rows = decay(optimizer), [{"x": x} for x in batches(precision)]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, schedule))
    scale_losses(trainer.accelerator, device, precision)
    trainer.train()
    return model, optimizer, schedule


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Its settings are shared by the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Transformers 4 leaves its choice there
    reset = functools.partial(needs("accelerate.state").AcceleratorState._reset_state, True)
    reset()
    yield
    reset()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("train", [with_lightning, with_accelerate, with_trainer])
@pytest.mark.usefixtures("fresh_accelerate")
def test_clips_and_skips_an_overflow_as_adamw_does(device, tmp_path, train, precision):
    expected, *_ = train(device, torch.optim.AdamW, precision, tmp_path)
    model, optimizer, schedule = train(device, FusedAdam, precision, tmp_path)
    assert_tensors_close(model.state_dict(), expected.state_dict(), 1e-4)
    taken = STEPS - (precision == "fp16")
    assert_all([state["step"] for state in optimizer.state.values()], taken)
    assert schedule is None or schedule.get_last_lr() == pytest.approx([SETTINGS["lr"] * 0.5**taken])


@pytest.mark.parametrize(
    ("kind", "options"), [(FusedAdam, {}), (FusedLamb, {}), (FusedLamb, {"max_grad_norm": 9})]
)
def test_float16_gradients_are_unscaled_by_the_step_since_grad_scaler_refuses_them(device, kind, options):
    (param,) = params = ones(device, 1, torch.float16)
    optimizer = kind(params, lr=0.1, master_weights=True, **options)
    for factor, expected in (1000, [0, 0]), (1, [0.1, 1]):
        scaler = new_scaler(device)
        optimizer.zero_grad()
        scaler.scale(param.float().sum() * factor).backward()
        scaler.step(optimizer)
        assert_all([optimizer.state[param]["exp_avg"][0], optimizer.state[param]["step"]], expected)


@pytest.mark.gpu
def test_grad_scaler_in_a_cuda_graph(device):
    (param,) = params = ones(device)
    optimizer, scaler, graph = FusedAdam(params, lr=0.1), new_scaler(device), torch.cuda.CUDAGraph()
    scaler.scale(param.sum())
    param.grad.fill_(256)
    scaler.step(optimizer)
    scaler.update()
    with torch.cuda.graph(graph):
        scaler.step(optimizer)
    for gradient in torch.inf, 256:
        param.grad.fill_(gradient)
        graph.replay()
    assert_all([param, optimizer.state[param]["exp_avg"]], [0.8, 0.8, 0.19, 0.19])
