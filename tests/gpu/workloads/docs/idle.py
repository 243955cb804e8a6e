import time

import torch

model, batch = torch.nn.Linear(4096, 4096).cuda(), torch.randn(2048, 4096)
for _ in range(20):
    time.sleep(0.02)  # A slow loader.
    x = batch.cuda()
    loss = model(x).square().mean()
    print(loss.item())
