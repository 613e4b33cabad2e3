"""distilgpt2 under Transformers and PEFT: `language_model.py trainer|peft|generate|device_map`."""

import os
import sys

import torch
import transformers
from common import DEVICE, ON_GPU, show

BATCH, LENGTH = (16, 256) if ON_GPU else (2, 128)


def source():
    """A GPU machine may have no network, so there the same architecture gets random weights."""
    if not ON_GPU:
        return "distilbert/distilgpt2"
    if not os.path.exists("weights"):
        transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)).save_pretrained("weights")
    torch.manual_seed(0)
    return "weights"


def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(source(), **options)


def fit(model):
    texts = [{"input_ids": text, "labels": text} for text in torch.randint(50257, (4 * BATCH, LENGTH))]
    settings = transformers.TrainingArguments(
        "output", per_device_train_batch_size=BATCH, num_train_epochs=1, save_strategy="no", report_to=[], bf16=ON_GPU
    )
    transformers.Trainer(model, settings, train_dataset=texts).train()
    return model.parameters()


def trainer():
    return fit(load())


def peft():
    from peft import LoraConfig, get_peft_model

    settings = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return fit(get_peft_model(load(), settings))


def continue_prompts(model):
    prompts = torch.randint(50257, (BATCH, LENGTH // 4)).to(DEVICE)
    options = {"do_sample": True, "max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(prompts, attention_mask=torch.ones_like(prompts), pad_token_id=0, **options)
    return [output.sequences, *output.logits]


def generate():
    return continue_prompts(load().to(DEVICE))


def device_map():
    model = load(device_map="auto")
    print("placed on", *sorted({str(place) for place in getattr(model, "hf_device_map", {}).values()}))
    return continue_prompts(model)


show(globals()[sys.argv[1]]())
