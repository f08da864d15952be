import copy

import pytest
import torch
from documented import follow
from support import DEV, to_host

import torch_limber

transformers = pytest.importorskip("transformers")
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(48).view(8, 6) % 7]


@pytest.fixture(autouse=True)
def on_the_device_alone(monkeypatch):
    """Undoes what a recipe sets, and holds that nothing falls back."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
    torch_limber.reset_metrics()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    assert not torch_limber.metrics().fallbacks


def tiny_model(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    options = {"num_attention_heads": 2, "tie_word_embeddings": True, "eos_token_id": None, "initializer_range": 0.5}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **options, attention_dropout=dropout))


def tiny_tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate("abcdefgh")}, "h"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=["input_ids"])


def test_loading_generating_saving_and_a_pipeline(tmp_path):
    reference, tokenizer = tiny_model().eval(), tiny_tokenizer()
    reference.save_pretrained(tmp_path / "in")
    paths = {"checkpoint": tmp_path / "in", "folder": str(tmp_path / "out")}
    done = follow("Loading, generating and saving", tokenizer=tokenizer, **paths)
    want = reference.generate(torch.tensor([[0, 1]]), max_new_tokens=4)
    assert done.model.device.type == done.generator.model.device.type == DEV
    assert done.tokens.tolist() == want.tolist()
    assert done.generator.model.lm_head.weight is done.generator.model.model.embed_tokens.weight
    torch.testing.assert_close(to_host(dict(done.generator.model.state_dict())), reference.state_dict(), rtol=0, atol=0)
    (answer,) = done.generator("a b", max_new_tokens=4, do_sample=False, return_tensors=True)
    assert answer["generated_token_ids"] == want[0].tolist()


def test_a_resumed_trainer_repeats_an_unbroken_one(tmp_path):
    def make_arguments():
        steps = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        return transformers.TrainingArguments(str(tmp_path), **steps, report_to=[], disable_tqdm=True)

    def train(checkpoint):
        names = {"model": tiny_model(dropout=0.3), "dataset": ROWS, "make_arguments": make_arguments}
        weight = follow("Trainer", checkpoint=checkpoint, **names).trainer.model.lm_head.weight
        assert weight.device.type == DEV
        return weight.detach().cpu()

    whole = train(None)
    assert not torch.allclose(whole, tiny_model().lm_head.weight)
    torch.testing.assert_close(train(str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), (DEV, torch.bfloat16), (DEV, torch.float16)])
def test_trainer_goes_where_the_variable_says_and_can_cast_there(device, dtype, tmp_path, monkeypatch):
    monkeypatch.delenv("ACCELERATE_TORCH_DEVICE")
    if device == DEV:
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEV)
    model, seen = tiny_model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: seen.append((logits.device.type, logits.dtype)))
    options = {
        "max_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), **options), train_dataset=ROWS).train()
    assert seen == [(device, dtype)]


def test_accelerate_trains_as_the_cpu_does_and_restores_its_state(tmp_path):
    def parts():
        model = tiny_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return {"model": model, "optimizer": optimizer, "loader": torch.utils.data.DataLoader(ROWS, batch_size=4)}

    def train(model, optimizer, loader, backward=torch.Tensor.backward):
        for batch in loader:
            backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        return model.lm_head.weight.detach().cpu().clone()

    done = follow("Accelerate", **parts())
    done.accelerator.save_state(tmp_path)
    assert done.model.device.type == DEV
    got = train(done.model, done.optimizer, done.loader, done.accelerator.backward)
    torch.testing.assert_close(got, train(**parts()))
    done.accelerator.load_state(tmp_path)
    assert torch.equal(done.model.lm_head.weight.cpu(), tiny_model().lm_head.weight)


def test_a_peft_adapter_trains_saves_and_merges(tmp_path):
    peft = pytest.importorskip("peft")
    model, ids = follow("PEFT", model=tiny_model()).model, ROWS[0]["input_ids"][None]
    reference = copy.deepcopy(model).cpu()
    for net in (model, reference):
        net(ids.to(net.device), labels=ids.to(net.device)).loss.backward()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    merged = peft.PeftModel.from_pretrained(tiny_model().to(DEV), tmp_path).merge_and_unload()
    assert not torch.allclose(reference(ids).logits, tiny_model()(ids).logits)
    assert merged.device.type == DEV
    torch.testing.assert_close(to_host(dict(merged.state_dict())), reference.merge_and_unload().state_dict())
    on_the_cpu = peft.PeftModel.from_pretrained(tiny_model(), tmp_path)  # its weights still go by way of the device
    torch.testing.assert_close(on_the_cpu.merge_and_unload().state_dict(), to_host(dict(merged.state_dict())))
