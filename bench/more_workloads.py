"""Seeded GPU training workloads with other models, or with `torch.compile`. Each is a generator, as in workloads.py."""

import torch
import torch.nn.functional as F
from workloads import gpt2, tokens, train


def vision_transformer():
    from torchvision.models import vit_b_16

    model = vit_b_16().cuda()
    return train(
        model, lambda _: F.cross_entropy(model(torch.randn(256, 3, 224, 224, device="cuda")), tokens(1000, 256))
    )


def mixture_of_experts():
    """Each token chooses 2 of 8 experts."""
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        vocab_size=8192, hidden_size=768, intermediate_size=1536, num_hidden_layers=8, num_attention_heads=12,
        num_key_value_heads=4, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        model = MixtralForCausalLM(config)
    return train(model, lambda _: model(x := tokens(8192, 32, 1024), labels=x).loss)


def encoder_decoder():
    from transformers import BartConfig, BartForConditionalGeneration

    with torch.device("cuda"):
        model = BartForConditionalGeneration(BartConfig(encoder_layers=8, decoder_layers=8, use_cache=False))
    return train(model, lambda _: model(tokens(50000, 48, 512), labels=tokens(50000, 48, 128)).loss)


def gpt_compiled():
    return gpt2(lambda: 1024, lambda model: model.compile())


def gpt_compiled_unfused():
    return gpt2(lambda: 1024, lambda model: model.compile(), fused=None)


def gpt_compiled_layers():
    return gpt2(lambda: 1024, lambda model: [layer.compile() for layer in model.transformer.h])


def resnet_compiled():
    from torchvision.models import resnet50

    model = resnet50().cuda().to(memory_format=torch.channels_last)
    model.compile()
    images = lambda: torch.randn(256, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)  # noqa: E731
    return train(model, lambda _: F.cross_entropy(model(images()), tokens(1000, 256)))


COMPILED = {f.__name__: f for f in (gpt_compiled, gpt_compiled_layers, resnet_compiled, gpt_compiled_unfused)}
WORKLOADS = {f.__name__: f for f in (vision_transformer, mixture_of_experts, encoder_decoder)}
