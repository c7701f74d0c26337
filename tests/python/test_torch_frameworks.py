"""install(), and the loader under accelerate, transformers' Trainer, Lightning and webdataset."""

import multiprocessing
import os

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import libstage.torch
from libstage.torch import DataLoader
from torch_datasets import Filled, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def installed():
    libstage.torch.install()
    yield
    libstage.torch.uninstall()


def from_our_workers(batch):
    """PyTorch's workers leave every tensor in its shared memory."""
    return not batch.is_shared()


def test_install_and_uninstall():
    class Derived(data.DataLoader):
        pass

    before, loader = dict(vars(data.DataLoader)), Derived(Filled(2), num_workers=1)
    for change, ours in [("install", True), ("install", True), ("uninstall", False)]:
        getattr(libstage.torch, change)()
        assert [from_our_workers(batch) for batch in loader] == [ours] * 2
        assert hasattr(loader, "stats") == ours
        assert not hasattr(loader, "state_dict") and not hasattr(data.DataLoader([]), "device")
    assert dict(vars(data.DataLoader)) == before


def test_only_what_is_rebuilt_from_our_loader_can_resume(installed):
    class Fallback:
        def __getattr__(self, name):
            return name

    class Mixed(data.DataLoader, Fallback):
        pass

    class Broken(list):
        state_dict, load_state_dict = lambda self: 1 / 0, print

    assert Mixed([]).state_dict == "state_dict"
    with pytest.raises(AttributeError, match="'DataLoader' object has no attribute 'state_dict'"):
        data.DataLoader([]).state_dict()
    rebuilt = data.DataLoader(Broken([1, 2]), timeout=DataLoader([]).timeout)
    batches = iter(rebuilt)
    with pytest.warns(UserWarning, match="cannot be saved: ZeroDivisionError"):
        state = rebuilt.state_dict()
    assert len(list(batches)) == 2
    with pytest.raises(ValueError, match="cannot be saved"):
        rebuilt.load_state_dict(state)


def test_a_loader_with_workers_of_its_own_gets_one_warning(installed):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    loader = stateful.StatefulDataLoader(Filled(2), num_workers=1)
    with pytest.warns(UserWarning) as caught:
        assert len([*loader, *loader]) == 4
    said = [str(each.message) for each in caught if "libstage" in str(each.message)]
    assert said == ["StatefulDataLoader starts its own workers, so it runs without libstage"]


def prepare_and_run(rank, ranks, folder):
    import accelerate

    # An earlier test may have left one that knows of a single process.
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", None, 2, rank)
    loader = DataLoader(Filled(8), 2, num_workers=1, restart_workers=True, schedule="dynamic")
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    batches = list(prepared)
    assert [int(batch[0, 0]) for batch in batches] == list(range(2 * rank, 8, 2 * ranks))
    assert all(map(from_our_workers, batches))
    assert (prepared.restart_workers, prepared.schedule) == (True, "dynamic")
    assert prepared.stats()["batches"] == 4 // ranks
    resume_prepared(accelerate, folder / "plain", 1)
    resume_prepared(accelerate, folder / "dynamic", 3, num_workers=1, schedule="dynamic")

    dispatched = accelerate.data_loader.prepare_data_loader(
        DataLoader(range(16), 2), put_on_device=True, dispatch_batches=True
    )
    states = [dispatched.state_dict() for _ in dispatched]
    if ranks == 1:
        dispatched.load_state_dict(states[5])
        assert [batch.tolist() for batch in dispatched] == [[12, 13], [14, 15]]
    elif rank == 0:
        with pytest.raises(ValueError, match="ahead of the trainer"):
            dispatched.load_state_dict(states[1])


def resume_prepared(accelerate, folder, stop, **options):
    """Two epochs, whose steps draw random numbers, must not notice a checkpoint at `stop`."""

    def train(resuming):
        torch.manual_seed(resuming)
        accelerator = accelerate.Accelerator(cpu=True)
        dataset = Points() if options else range(16)
        loader = accelerator.prepare(DataLoader(dataset, 2, shuffle=True, **options))
        accelerator.register_for_checkpointing(loader)
        if resuming:
            accelerator.load_state(folder)
        seen = []
        for batch in (batch for _ in range(2) for batch in loader):
            seen.append((batch, torch.rand(())))
            if len(seen) == stop and not resuming:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        return seen

    assert_same(train(False)[stop:], train(True))


@pytest.mark.parametrize("ranks", [1, 2])
def test_accelerate(ranks, installed, tmp_path):
    pytest.importorskip("accelerate")
    # In children, since accelerate's state belongs to the process.
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=prepare_and_run, args=(r, ranks, tmp_path)) for r in range(ranks)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * ranks


class Points(data.Dataset):
    """Its samples are random, so the loss depends on the workers' streams too."""

    width = 3

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": torch.randn(self.width) + index / 16, "index": index}


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, x, index):
        self.seen.append((index.tolist(), x.shape[1], from_our_workers(x)))
        return {"loss": (self.weight * x - 1).square().mean()}


def test_transformers_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    def train():
        model = Regression()
        arguments = transformers.TrainingArguments(
            tmp_path, num_train_epochs=2, per_device_train_batch_size=4, learning_rate=0.1,
            dataloader_num_workers=2, use_cpu=True, report_to=[], save_strategy="no",
            disable_tqdm=True,
        )  # fmt: skip
        loss = transformers.Trainer(model, arguments, train_dataset=Points()).train().training_loss
        return (loss, model.weight.item()), {ours for *_, ours in model.seen}

    theirs, used = train()
    assert used == {False} and theirs[1] != 1
    libstage.torch.install()
    try:
        assert train() == (theirs, {True})
    finally:
        libstage.torch.uninstall()


@pytest.fixture
def fit(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch, _):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(loader, checkpoint=None, every=None, **options):
        torch.manual_seed(bool(checkpoint))
        saver = lightning.pytorch.callbacks.ModelCheckpoint
        savers = [saver(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=every)]
        trainer = lightning.Trainer(
            max_epochs=3, accelerator="cpu", logger=False, callbacks=savers,
            enable_progress_bar=False, enable_model_summary=False, **options,
        )  # fmt: skip
        module = Module()
        trainer.fit(module, loader, ckpt_path=checkpoint and tmp_path / f"step={checkpoint}.ckpt")
        return module.model.weight.item(), [step[:2] for step in module.model.seen]

    return run


def test_lightning_fits_twice_as_with_pytorchs_workers(fit):
    def twice(kind):
        loader = kind(Points(), 4, shuffle=True, num_workers=2, persistent_workers=True)
        first = fit(loader)
        assert multiprocessing.active_children() == []
        loader.dataset.width = 5
        return first, fit(loader)

    ours = twice(DataLoader)
    assert ours == twice(data.DataLoader)
    assert {width for _, width in ours[1][1]} == {5}


@pytest.mark.parametrize(
    ("every", "steps", "options"), [(2, (4, 6), {}), (3, (3,), {"limit_train_batches": 3})]
)
def test_lightning_resumes(every, steps, options, fit):
    def make():
        return DataLoader(Points(), 4, shuffle=True, num_workers=1, schedule="dynamic")

    weight, seen = fit(make(), every=every, **options)
    for step in steps:
        assert fit(make(), checkpoint=step, **options) == (weight, seen[step:])


def test_our_options_survive_lightnings_change_of_sampler():
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    loader = DataLoader(range(8), 2, num_workers=1, restart_workers=True, schedule="dynamic")
    rebuilt = utilities._update_dataloader(loader, data.DistributedSampler(range(8), 2, 1, False))
    assert (rebuilt.restart_workers, rebuilt.schedule) == (True, "dynamic")
    assert [batch.tolist() for batch in rebuilt] == [[1, 3], [5, 7]]


def test_webdataset(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    shards = [str(tmp_path / f"{number}.tar") for number in range(2)]
    for number, shard in enumerate(shards):
        with webdataset.TarWriter(shard) as writer:
            for index in range(5):
                writer.write({"__key__": f"{number}-{index}", "npy": torch.randn(4096).numpy()})

    def read():
        samples = webdataset.WebDataset(shards, shardshuffle=False).decode().to_tuple("npy")
        return list(webdataset.WebLoader(samples, batch_size=2, num_workers=2))

    theirs = read()
    libstage.torch.install()
    try:
        ours = read()
    finally:
        libstage.torch.uninstall()
    assert_same(ours, theirs)
    assert [from_our_workers(batch) for (batch,) in ours + theirs] == [True] * 6 + [False] * 6
