"""Small training programs. `python training_loops.py NAME...` prints a digest of each one's results."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from common import DEVICE, ROWS, WIDTH, batch, mlp, show, train
from torch import nn
from torch.utils.checkpoint import checkpoint


def plain():
    return train(mlp(), lambda model, step: model(batch(step)).sin().mean().backward())


def autocast():
    def backward(model, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch(step)).float().sin().mean()
        loss.backward()

    return train(mlp(), backward)


def convolution():
    layers = [layer for _ in range(4) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True))]
    images = lambda: torch.randn(ROWS // 512, 16, 64, 64, device=DEVICE).to(memory_format=torch.channels_last)  # noqa: E731
    return train(nn.Sequential(*layers), lambda model, _: model(images()).sin().mean().backward())


def attention():
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 256, batch_first=True) for _ in range(2)]
    return train(nn.Sequential(*layers), lambda model, _: model(batch().view(-1, 32, WIDTH)).sin().mean().backward())


def accumulation():
    return train(mlp(), lambda model, step: [model(batch(step + part)).sin().mean().backward() for part in range(2)])


def checkpointing():
    def backward(model, step):
        hidden = batch(step).requires_grad_()
        for index, layer in enumerate(model):
            hidden = checkpoint(layer, hidden, use_reentrant=index % 2 == 0) if index % 3 else layer(hidden)
        hidden.sin().mean().backward()

    return train(mlp(12), backward)


def user_hooks():
    def backward(model, step):
        hidden = model[:4](batch(step))
        hidden.register_hook(lambda gradient: gradient * 2)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().half(), lambda packed: packed.float()
        ):
            hidden = model[4](hidden)
        model[5:](hidden).sin().mean().backward()

    return train(mlp(), backward)


def retain_graph():
    def backward(model, step):
        output = model(batch(step))
        output.sin().mean().backward(retain_graph=True)
        output.cos().mean().backward()

    return train(mlp(), backward)


def double_backward():
    def backward(model, step):
        inputs = batch(step).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sin().sum(), inputs, create_graph=True)
        slope.square().mean().backward()

    return train(mlp(3), backward)


def functional():
    def backward(model, step):
        model(batch(step)).sin().mean().backward()
        loss = lambda weights: torch.func.functional_call(model, weights, batch(step)).cos().mean()  # noqa: E731
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        for name, gradient in torch.func.grad(loss)(weights).items():
            model.get_parameter(name).grad += gradient

    return train(mlp(4), backward)


def data_loader():
    data = torch.utils.data.TensorDataset(torch.randn(4, ROWS, WIDTH))
    options = {"num_workers": 2, "pin_memory": DEVICE == "cuda", "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(data, batch_size=None, **options))
    return train(mlp(), lambda model, _: model(next(batches)[0].to(DEVICE, non_blocking=True)).sin().mean().backward())


def recurrent():
    def backward(model, step):
        sequences = batch().view(16, -1, WIDTH)
        packed = nn.utils.rnn.pack_padded_sequence(sequences, sorted([16, 9] * (ROWS // 32), reverse=True))
        model[1](model[0](packed)[0])[0].data.sin().mean().backward()
        model[0](sequences)[0].sin().mean().backward()

    return train(nn.ModuleList([nn.LSTM(WIDTH, WIDTH, 2, dropout=0.1), nn.GRU(WIDTH, WIDTH)]), backward)


def scaled_and_averaged():
    model = mlp().to(DEVICE)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(DEVICE)
    for step in range(4):
        with torch.autocast(DEVICE, torch.float16, enabled=DEVICE == "cuda"):
            loss = model(batch(step)).float().sin().mean()
        with torch.inference_mode():
            checked = average(batch()).mean()
        torch.save(model, io.BytesIO())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        average.update_parameters(model)
    return [checked, *average.parameters()]


def line_search():
    model, inputs = mlp().to(DEVICE), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def evaluate():
        optimizer.zero_grad()
        loss = model(inputs).sin().mean()
        loss.backward()
        return loss

    optimizer.step(evaluate)
    return list(model.parameters())


def scripted():
    model = torch.jit.script(mlp())
    # Which of its passes are optimised may depend on timing.
    with torch.jit.optimized_execution(False):
        return train(model, lambda model, step: model(batch(step)).sin().mean().backward())


def adversarial():
    def backward(model, step):
        fake = model[:4](batch(step))
        model[4:](fake.detach()).sin().mean().backward()
        model[4:](fake).cos().mean().backward(inputs=list(model[:4].parameters()))

    return train(mlp(), backward)


def two_threads():
    models, inputs = [mlp(4), mlp(4)], batch()
    learn = lambda model: train(model, lambda model, _: model(inputs).sin().mean().backward(), steps=6)  # noqa: E731
    with ThreadPoolExecutor(2) as pool:
        return [weight for weights in pool.map(learn, models) for weight in weights]


def compiled(mode=None):
    @torch.compile(mode=mode, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    def loss(model, inputs):
        hidden = model[:4](inputs)
        torch._dynamo.graph_break()
        return model[4:](hidden).sin().mean()

    return train(mlp(), lambda model, _: loss(model, batch()).backward(), steps=5)


def reduce_overhead():
    return compiled("reduce-overhead")


def side_stream():
    side = torch.cuda.Stream()

    def backward(model, step):
        hidden = model[:4](batch(step))
        side.wait_stream(torch.cuda.current_stream())
        hidden.record_stream(side)
        with torch.cuda.stream(side):
            loss = model[4:](hidden).sin().mean()
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()

    return train(mlp(), backward)


def graphed():
    model = mlp().cuda()
    front = torch.cuda.make_graphed_callables(model[:4], (batch(),))
    return train(model, lambda model, _: model[4:](front(batch())).sin().mean().backward())


def main(names):
    for name in names:
        torch.manual_seed(0)
        print(name, end=" ")
        show(globals()[name]())


if __name__ == "__main__":
    main(sys.argv[1:])
