import torch

a, side = torch.ones(4096, 4096, device="cuda"), torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    out = (a @ a).relu()
print(out.sum().item())
