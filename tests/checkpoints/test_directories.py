"""Which files a save replaces, which it keeps, and where it refuses to write."""

from checkpoint_helpers import run


def test_export_keeps_a_files_optimizer_state(shell):
    code = """
    model, optimizer = trained()
    contents = collections.OrderedDict(model=model.state_dict(), run={"optimizer": optimizer.state_dict()})
    import argparse, functools, itertools, pickle
    forms = [contents, {"model": model, "optimizer": optimizer}, argparse.Namespace(**contents)]
    formats = ({}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4})
    writers = [functools.partial(torch.save, **options) for options in formats] + [pickle.dump]
    for form, write in itertools.product(forms, writers):
        with open("run.pt", "wb") as file:
            write(form, file)
        before = Path("run.pt").read_bytes()
        with pytest.raises(ValueError, match="would delete its optimizer state"):
            elbowroom.export(model, "run.pt", destroy=True)
        assert Path("run.pt").read_bytes() == before and model[0].weight.numel() == 32
    Path("served.pt").write_text("no checkpoint")
    for source in (network(), model):
        elbowroom.export(source, "served.pt")
        assert torch.equal(torch.load("served.pt")["0.weight"], source[0].weight)
    """
    run(shell, code)


def test_only_stale_files_of_the_same_kind_go(shell):
    code = """
    import peft, tokenizers
    from transformers import AutoTokenizer, EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel
    from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments
    def gpt():
        return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    def trainer(model, **options):
        made = Trainer(model, TrainingArguments("logs", report_to=[], use_cpu=True), **options)
        made.create_optimizer_and_scheduler(10)
        return made
    lora = lambda: peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    adapt = lambda model, **options: peft.get_peft_model(copy.deepcopy(model), lora(), **options)
    files = lambda path: {it.name: it.is_file() and it.read_bytes() for it in Path(path).iterdir()}
    def put(path, *names):
        for name in names:
            Path(path, name).write_text("mine")
        return dict.fromkeys(names, b"mine")
    def refuses(write, obj, path, message, directory=None):
        before = files(directory or path)
        with pytest.raises(ValueError, match=message):
            write(obj, path)
        assert files(directory or path) == before

    # An adapter beside its base model, whole or in shards.
    base = gpt()
    for path, size in [("whole", "1GB"), ("shards", 2000)]:
        base.save_pretrained(path, max_shard_size=size)
        put(path, "README.md", "model.fp16.safetensors", "tokenizer.model")
        before = files(path)
        for write in (elbowroom.save, elbowroom.export):
            write(adapted := adapt(base), path)
            assert files(path).items() > before.items()
            assert files(path).keys() - before.keys() == {"adapter_config.json", "adapter_model.safetensors"}
            assert values(peft.PeftModel.from_pretrained(copy.deepcopy(base), path)) == values(adapted)
            elbowroom.load(other := adapt(base), path)
            assert values(other) == values(adapted)
        refuses(elbowroom.save, gpt(), path, "holds an adapter")
        refuses(elbowroom.save, trainer(adapted), path, "resume_from_checkpoint would load")
    before = files("whole")
    elbowroom.save(base, "whole")
    assert files("whole") == before

    # Each adapter has its own place.
    def two_adapters():
        model = adapt(base)
        model.add_adapter("second", lora())
        model.set_adapter("second")
        return model
    for make in (two_adapters, lambda: adapt(base, adapter_name="second")):
        elbowroom.save(source := make(), "adapters")
        elbowroom.load(other := make(), "adapters")
        assert values(other) == values(source) and "adapter_model.safetensors" in files("adapters")

    # Shards and their index go. Variants stay, and so does a pickle unless a loader would prefer it.
    base.save_pretrained("model", max_shard_size=2000)
    kept = put("model", "model.fp16-00001-of-00002.safetensors", "model.safetensors.index.fp16.json", "vocab.txt")
    kept |= put("model", "pytorch_model.bin", "special_tokens_map.json", "model-1-of-2.safetensors")
    elbowroom.export(source := gpt(), "model")
    assert files("model").keys() - kept.keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert files("model").items() > kept.items() and values(GPT2LMHeadModel.from_pretrained("model")) == values(source)
    source = gpt()
    source.save_pretrained = lambda path, **_: GPT2LMHeadModel.save_pretrained(source, path, max_shard_size=2000)
    elbowroom.save(trainer(source), "model")
    (resumed := trainer(gpt()))._load_from_checkpoint("model")
    assert values(resumed.model) == values(source) and "pytorch_model.bin" not in files("model")

    # Training state and a tokenizer's files are replaced as sets.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    source = trainer(gpt(), processing_class=PreTrainedTokenizerFast(tokenizer_object=words))
    source.add_callback(stopping := EarlyStoppingCallback())
    stopping.early_stopping_patience_counter = 2
    elbowroom.save(source, "run")
    before = files("run")
    put("run", "scaler.pt", "rng_state_1.pth", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
    elbowroom.save(source, "run")
    assert files("run").keys() == before.keys() and AutoTokenizer.from_pretrained("run").chat_template is None
    callbacks = json.loads(before["trainer_state.json"])["stateful_callbacks"]
    assert callbacks["EarlyStoppingCallback"]["attributes"] == {"early_stopping_patience_counter": 2}

    # Weights alone never join training state.
    for write, obj in [(elbowroom.export, source), (elbowroom.save, base), (elbowroom.export, adapted)]:
        refuses(write, obj, "run", "training checkpoint: it holds optimizer.pt")
    refuses(elbowroom.export, base, "run/model.safetensors", "training checkpoint", "run")
    for _ in range(2):
        source.save_state()
        elbowroom.export(source, "logs")
        elbowroom.save(base, "parts")
        elbowroom.save(source.optimizer, "parts/optimizer.pt")
    assert "trainer_state.json" in files("logs")
    refuses(elbowroom.export, base, "parts", "training checkpoint")
    """
    run(shell, code, "transformers", "peft")
