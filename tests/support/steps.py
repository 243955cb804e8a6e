"""A kernel that faults or hangs when it is told to, for the scripts that the tests trace.

step(control, tag) writes to a bad address if *control is its tag, and goes on for as long as that is -tag.
"""

from ctypes import c_int, c_size_t

from cuda_driver import IS_MOCK, add_node, launch, library, load, make, node_params

STEP = load(
    "_Z4stepPVii",
    b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry _Z4stepPVii(.param .u64 control, .param .u32 tag) {
  .reg .b64 address;
  .reg .b32 own, stay, order;
  .reg .pred is_told;
  ld.param.u64 address, [control];
  ld.param.u32 own, [tag];
  neg.s32 stay, own;
AGAIN:
  ld.volatile.global.u32 order, [address];
  setp.eq.s32 is_told, order, stay;
  @is_told bra AGAIN;
  setp.eq.s32 is_told, order, own;
  mov.u64 address, 8;
  @is_told st.global.u32 [address], own;
  ret;
}
""",
)
control = make("cuMemHostAlloc", c_size_t(4096), 0)
order = c_int.from_address(control.value)
order.value = 0
stream, other = make("cuStreamCreate", 1), make("cuStreamCreate", 1)


def step_node(graph, tag, *after):
    return add_node("cuGraphAddKernelNode_v2", graph, after, node_params(STEP, control, tag))


def chain(*tags):
    graph, nodes = make("cuGraphCreate", 0), []
    for tag in tags:
        nodes.append(step_node(graph, tag, *nodes[-1:]))
    return graph, nodes


def steps(*tags, on=stream, pointer=control):
    return [launch(STEP, pointer, tag, stream=on) for tag in tags]


def sync():
    status = library.cuCtxSynchronize()
    print(status, flush=True)
    return status


def await_fault():
    """Returns once the driver refuses launches."""
    if IS_MOCK:
        library.mock_notice_fault()
    while steps(99) == [0]:
        pass
