"""For docs/nan.md: one launch divides 0 by 0, and the next passes the NaNs on."""

from cuda_driver import DIVIDE, floats, launch_divide, load, make, upload

divide, stream = load(DIVIDE), make("cuStreamCreate", 0)
x, y, z = upload(floats(0, 0, 1, 1)), upload(bytes(16)), upload(bytes(16))
launch_divide(divide, x, y, 4, 0, stream)
launch_divide(divide, y, z, 4, 2, stream)
