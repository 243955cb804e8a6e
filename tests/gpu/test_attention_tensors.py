"""The tensors of attention's structs and of TMA descriptors, against what the program knows."""

import json

import pytest

from harness import entries, of_type, script
from workload_commands import torch_script

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("healthy")]

ENCODE = """
import json, random
random.seed(1)
ptx = b".version 8.0\\n.target sm_75\\n.entry take(.param .align 64 .b8 map[128]) { ret; }"
take = load("take", ptx)
ROOM = 1 << 28
memory = allocate(ROOM).value
storage = ctypes.create_string_buffer(256)
map_address = -(-ctypes.addressof(storage) // 128) * 128
# In the order of CUtensorMapDataType.
TYPES = [("uint8", 1), ("uint16", 2), ("uint32", 4), ("int32", 4), ("uint64", 8), ("int64", 8),
         ("float16", 2), ("float32", 4), ("float64", 8), ("bfloat16", 2),
         ("float32", 4), ("float32", 4), ("float32", 4)]
encoded = []
for code, (dtype, size) in enumerate(TYPES):
    for rank in [1, 2, 3, 4, 5] * 4:
        sizes = [random.randint(1, 300)] + [random.randint(1, 9) for _ in range(rank - 1)]
        strides, reach = [], sizes[0] * size
        for count in sizes[1:]:
            strides.append(-(-reach // 16) * 16 + 16 * random.randint(0, 3))
            reach = strides[-1] * count
        if rank > 1 and sizes[-1] == 1:
            strides[-1] += random.randint(1, 15) << 36
        swizzle = random.randint(0, 3)
        box = [16 * random.randint(1, 1 << swizzle) // size] + [random.randint(1, 4) for _ in strides]
        steps = [1] + [random.randint(1, 2) for _ in strides]
        status = library.cuTensorMapEncodeTiled(
            c_void_p(map_address), code, rank, c_void_p(memory + 16 * random.randint(0, 99)),
            (c_uint64 * 5)(*sizes), (c_uint64 * 5)(*strides), (c_uint * 5)(*box), (c_uint * 5)(*steps),
            0, swizzle, random.randint(0, 3), random.randint(0, 1) if "float" in dtype else 0)
        if status == 801:  # CUDA_ERROR_NOT_SUPPORTED, before Hopper.
            break
        assert status == 0, (status, dtype, sizes, strides, box, swizzle)
        data = ctypes.string_at(map_address, 128)
        assert launch(take, data) == 0
        in_elements = [each // size for each in strides[::-1]] + [1]
        tensor = {"dtype": dtype, "shape": sizes[::-1], "strides": in_elements}
        encoded.append((tensor | ({"inferred": True} if dtype.startswith("uint") else {}), data.hex(" ", 4)))
call("cuCtxSynchronize")
json.dump(encoded, open(sys.argv[1], "w"))
"""

ATTEND = """
import json, sys
from torch.nn.attention import SDPBackend, sdpa_kernel
def new(length):
    return torch.randn(2, length, 4, 64, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_()
q, k, v = new(200), new(200), new(200)
with sdpa_kernel(SDPBackend.BACKEND):
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)
    grad = torch.randn_like(out)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad)
known = dict(q=q, k=k, v=v, out=out, grad=grad, dq=dq, dk=dk, dv=dv)
facts = {name: [hex(each.data_ptr()), list(each.shape), list(each.stride())] for name, each in known.items()}
json.dump(facts, open("FOLDER/truth.json", "w"))
"""


def test_tensor_maps_read_as_they_were_encoded(tracer):
    run = tracer.trace(script(ENCODE, tracer.folder / "encoded.json"))
    encoded = json.loads((tracer.folder / "encoded.json").read_text())
    if not encoded:
        pytest.skip("this GPU has no TMA")
    wrong = []
    for launch, (tensor, data) in zip(run.launches, encoded, strict=True):
        found = [entry["tensor"] for entry in entries(launch) if "tensor" in entry]
        if found != [tensor]:
            wrong.append(f"encoded {tensor}\nread {found}\n{data}")
    assert not wrong, f"{len(wrong)} of {len(encoded)} differ:\n" + "\n".join(wrong[:: len(wrong) // 20 + 1])


def attend(tracer, backend):
    source = ATTEND.replace("BACKEND", backend).replace("FOLDER", str(tracer.folder))
    run = tracer.trace(torch_script(tracer, source))
    assert [notice for notice in of_type(run.records, "notice") if notice["kind"] == "layouts"] == []
    return run.launches, json.loads((tracer.folder / "truth.json").read_text())


@pytest.mark.parametrize(
    ("backend", "kernels", "pointers", "scalars"),
    [
        (
            "FLASH_ATTENTION",
            ("flash_fwd", "flash_bwd_dq_dk_dv"),
            "q_ptr k_ptr v_ptr o_ptr do_ptr dq_ptr dk_ptr dv_ptr",
            {"scale_softmax": 0.25, "is_causal": True, "h": 4, "seqlen_k": 200},
        ),
        (
            "EFFICIENT_ATTENTION",
            ("fmha_cutlassF", "fmha_cutlassB"),
            "query_ptr key_ptr value_ptr output_ptr "
            "grad_output_ptr grad_query_ptr grad_key_ptr grad_value_ptr",
            {"scale": 0.25, "custom_mask_type": 1, "num_heads": 4, "num_keys": 200},
        ),
    ],
    ids=["flash", "efficient"],
)
def test_attention_has_the_programs_tensors(tracer, backend, kernels, pointers, scalars):
    launches, truth = attend(tracer, backend)
    for kernel, count in zip(kernels, (4, 8)):
        launch = next(each for each in launches if kernel in each["name"])
        found = {entry.get("name"): entry for entry in entries(launch)}
        assert {name: found[name]["value"] for name in scalars} == scalars, launch["args"]
        for name, (address, shape, strides) in zip(pointers.split()[:count], truth.values()):
            # The kernels have the sequence before the heads.
            shape, strides = ([each[0], each[2], each[1], each[3]] for each in (shape, strides))
            expected = {"dtype": "bfloat16", "shape": shape, "strides": strides}
            assert (found[name]["value"], found[name].get("tensor")) == (address, expected), (kernel, name)


def test_cudnns_attention_has_the_programs_shapes(tracer):
    launches, truth = attend(tracer, "CUDNN_ATTENTION")
    forward = next(each for each in launches if "sdpa" in each["name"])
    found = {entry["value"]: entry["tensor"] for entry in entries(forward) if "tensor" in entry}
    for name in ("q", "k", "v", "out"):
        address, shape, strides = truth[name]
        assert address in found, (name, forward["name"], forward["args"], forward["undecoded"])
        # Before Hopper, cuDNN has the keys transposed.
        assert sorted(zip(found[address]["shape"], found[address]["strides"])) == sorted(zip(shape, strides))
