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


def test_a_loaded_model_trains_with_the_kernels_package_installed(tmp_path):
    pytest.importorskip("kernels")
    tiny_model().save_pretrained(tmp_path)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEV).train(), ROWS[0]["input_ids"][None]
    torch.testing.assert_close(model(ids.to(DEV), labels=ids.to(DEV)).loss.cpu(), tiny_model()(ids, labels=ids).loss)


def test_a_static_cache_streams_from_another_thread():
    prompt, tokenizer = torch.tensor([[0, 1, 5]]), tiny_tokenizer()
    done = follow("Streaming and static caches", model=tiny_model().eval().to(DEV), prompt=prompt, tokenizer=tokenizer)
    assert done.text == tokenizer.decode(tiny_model().eval().generate(prompt, max_new_tokens=4)[0, 3:])


def test_sentence_transformers_embeds_as_on_the_cpu(tmp_path):
    library, tokenizer = pytest.importorskip("sentence_transformers"), tiny_tokenizer()
    tokenizer.pad_token, tokenizer.model_input_names = "h", ["input_ids", "attention_mask"]
    config = transformers.BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    for part in (transformers.BertModel(config), tokenizer):
        part.save_pretrained(tmp_path)
    sentences = ["a b c", "d", "e f"]
    got = follow("sentence-transformers", checkpoint=str(tmp_path), sentences=sentences).vectors
    assert torch_limber.metrics().executions
    torch.testing.assert_close(got, library.SentenceTransformer(str(tmp_path), device="cpu").encode(sentences))


def test_a_quantized_checkpoint_comes_back_on_the_device(tmp_path):
    pytest.importorskip("torchao")
    model, other = (torch.nn.Sequential(torch.nn.Linear(32, 8)) for _ in range(2))
    want = model(x := torch.randn(3, 32))
    other.load_state_dict(follow("torchao", model=model, path=tmp_path / "file").weights, assign=True)
    assert torch.equal(other(x.to(DEV)), model(x.to(DEV)))
    torch.testing.assert_close(other(x.to(DEV)).cpu(), want, rtol=0, atol=0.02)


def test_trl_fine_tunes_as_on_the_cpu(tmp_path):
    trl, datasets, tokenizer = pytest.importorskip("trl"), pytest.importorskip("datasets"), tiny_tokenizer()
    from accelerate.state import AcceleratorState

    tokenizer.pad_token, tokenizer.eos_token = "h", "g"
    dataset = datasets.Dataset.from_dict({"text": ["a b c", "d e", "f a b c d", "b b"]})
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "bf16": False}
    options = {"output_dir": str(tmp_path), "save_strategy": "no", "report_to": [], **steps}
    reference = trl.SFTTrainer(
        tiny_model(), trl.SFTConfig(**options), train_dataset=dataset, processing_class=tokenizer
    )
    reference.train()
    AcceleratorState._reset_state(reset_partial_state=True)
    model = follow("TRL", model=tiny_model(), options=options, dataset=dataset, tokenizer=tokenizer).trainer.model
    assert model.device.type == DEV and not torch.equal(reference.model.lm_head.weight, tiny_model().lm_head.weight)
    torch.testing.assert_close(model.lm_head.weight.cpu(), reference.model.lm_head.weight)


def test_a_late_error_in_a_model_names_the_line_that_called_it():
    model = tiny_model().to(DEV)
    with pytest.raises(IndexError, match=r"(?s)modeling_llama\.py.*test_hugging_face\.py"):
        model(torch.tensor([[1, 777]]).to(DEV)).logits.cpu()


def test_a_cache_stays_on_the_device_whatever_requests_came_before():
    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=128, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval().to(DEV)
    for length in (127, 47, 255):
        model.generate(torch.full((1, length), 5).to(DEV), min_new_tokens=3, max_new_tokens=3)
    report = str(torch_limber.explain())
    assert torch_limber.metrics().downloaded_bytes < 20_000
    assert len(report.splitlines()) <= 40 and "site-packages" not in report
