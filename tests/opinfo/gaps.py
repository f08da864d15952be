"""Every known gap: for an entry of the database, the tests that it fails and why. Each is a strict xfail."""

_NO_LDL = "XLA has no pivoted LDL factorisation"

#: The tests are "static", "dynamic", "writing", "dtypes", "errors" and "device"; the last fails on a CPU fallback.
GAPS = {
    "_upsample_bilinear2d_aa": {"dtypes": "in uint8 the CPU uses fixed point, so a pixel can differ by 1"},
    "chalf": dict.fromkeys(["static", "dynamic", "dtypes"], "XLA has no complex32, so it is refused"),
    "grid_sampler_2d": {"dtypes": "in 16 bits the CPU rounds the coordinates, and is the further from float64"},
    "linalg.ldl_factor": {"device": _NO_LDL},
    "linalg.ldl_factor_ex": {"device": _NO_LDL},
    "linalg.ldl_solve": {"device": _NO_LDL},
}
