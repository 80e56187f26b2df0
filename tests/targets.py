"""The devices that kernels are compiled for."""

from ckprof.instances import Target

H100 = Target("cuda", "H100", "sm_90", 132, 227 * 1024)
TARGETS = {
    "sm_90": H100,
    "sm_80": Target("cuda", "A100", "sm_80", 108, 163 * 1024),
    "sm_89": Target("cuda", "L40S", "sm_89", 142, 99 * 1024),
    "sm_100": Target("cuda", "B200", "sm_100", 148, 227 * 1024),
    "sm_120": Target("cuda", "RTX 5090", "sm_120", 170, 99 * 1024),
    "gfx942": Target("hip", "MI300X", "gfx942", 304, 64 * 1024),
    "gfx950": Target("hip", "MI355X", "gfx950", 256, 160 * 1024),
    "gfx1201": Target("hip", "RX 9070", "gfx1201", 32, 64 * 1024),
}
