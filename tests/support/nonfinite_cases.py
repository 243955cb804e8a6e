"""PyTorch code with NaNs and infinities, for the default device. So it runs on a GPU and on the mock."""

import torch

NAN, INF = float("nan"), float("inf")


def masks():
    scores = torch.randn(8, 8)
    keeps = torch.ones(8, 8, dtype=torch.bool).tril()
    mask = torch.full((8, 8), -INF).triu(1)
    (scores + mask).softmax(-1).sum().item()
    torch.where(keeps, scores, -INF).log_softmax(-1).cpu()
    scores.masked_fill(~keeps.tril(-1), -INF).logsumexp(-1).cpu()
    (scores + keeps.float().log()).softmax(-1)
    ordered = scores.sort().values
    ordered.masked_fill(ordered.softmax(-1).cumsum(-1) <= 0.1, -INF).softmax(-1).cpu()


def removals():
    x = torch.randn(64)
    (x.log() * 2).nan_to_num().sum().item()
    x.sqrt().nansum().item()
    roots = x.sqrt()
    torch.where(roots.isnan(), 0, roots).sum().item()
    roots = x.sqrt()
    roots.masked_fill_(roots.isnan(), 0).sum().item()
    torch.full((4, 4), -INF).softmax(-1).nan_to_num_().sum().item()
    x.masked_fill(x < 0, NAN).nansum().item()
    zeros = torch.zeros(4, requires_grad=True)
    zeros.norm().backward()


def garbage():
    torch.full((4096,), NAN)
    cache = torch.empty(4096)
    cache[:100] = torch.randn(100)
    torch.cat([cache.clone(), cache]).half()[:100].sum().item()


def train(steps, scale, loss_of=lambda y: y.square().mean()):
    """Returns the scale at the end."""
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    device = model.weight.device.type
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=scale, backoff_factor=0.125)
    for _ in range(steps):
        with torch.autocast(device, torch.half):
            loss = loss_of(model(torch.randn(4, 8)).float())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return scaler.get_scale()


def handled_overflow():
    assert 1 < train(6, 2.0**24) < 2.0**24


def healthy():
    for case in (masks, removals, garbage, handled_overflow):
        case()


def hidden_in_forward():
    x = torch.randn(64, requires_grad=True)
    torch.where(x > 0, x.sqrt(), 0).sum().backward()  # hidden_in_forward
    x.grad.sum().item()


def masked_row():
    torch.full((4, 4), -INF).softmax(-1).sum().item()  # masked_row


def forward_under_scaler():
    train(2, 4.0, lambda y: y.log().mean())  # forward_under_scaler


def never_recovers():
    train(6, 64.0, lambda y: (y * 0).sqrt().sum())


def harmful():
    for case in (hidden_in_forward, masked_row, never_recovers, forward_under_scaler):
        case()
