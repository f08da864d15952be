import pytest
import torch
from documented import follow
from support import DEV, noise

import torch_limber

lightning = pytest.importorskip("lightning")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(3, 1)

    def training_step(self, x):
        y = self.linear(x[x[:, 0] > 0])
        self.seen = y.device.type, y.dtype
        self.log("loss", loss := y.float().square().sum(), on_epoch=True, batch_size=len(x))
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def fit(trainer, **options):
    model = Regression()
    trainer.fit(model, torch.utils.data.DataLoader(noise(16, 3), batch_size=8), **options)
    return model


def test_it_trains_and_resumes_as_on_the_cpu(tmp_path):
    torch_limber.reset_metrics()
    first = follow("Lightning", options=QUIET | {"max_epochs": 1, "gradient_clip_val": 1}).trainer
    fit(first)
    first.save_checkpoint(tmp_path / "first.ckpt")
    options = QUIET | {"max_epochs": 2, "gradient_clip_val": 1}
    ours, theirs = follow("Lightning", options=options).trainer, lightning.Trainer(accelerator="cpu", **options)
    got, want = fit(ours, ckpt_path=tmp_path / "first.ckpt"), fit(theirs)
    assert got.seen == (DEV, torch.float32) and not torch_limber.metrics().fallbacks
    torch.testing.assert_close(got.linear.weight.cpu(), want.linear.weight)
    torch.testing.assert_close(ours.callback_metrics["loss"].cpu(), theirs.callback_metrics["loss"])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_mixed_precision_casts_on_the_device(precision, dtype):
    trainer = follow("Lightning", options=QUIET | {"max_steps": 1, "precision": precision}).trainer
    assert fit(trainer).seen == (DEV, dtype)


def test_the_search_for_a_batch_size_stops_where_memory_runs_out(tmp_path):
    class Hungry(Regression):
        batch_size = 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(noise(64, 3), batch_size=self.batch_size)

        def training_step(self, x):
            return self.linear(x).sum() * torch.rand(3 if len(x) < 8 else 2**42, device=DEV).sort().values[0]

    trainer = follow("Lightning", options=QUIET | {"max_epochs": 1, "default_root_dir": tmp_path}).trainer
    assert lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(Hungry(), steps_per_trial=1) == 4
