"""Every known gap: for an entry of the database, the tests that it fails and why. Each is a strict xfail."""

_NO_LDL = "XLA has no pivoted LDL factorisation"

#: The tests are "static", "dynamic", "writing", "dtypes", "errors" and "device"; the last fails on a CPU fallback.
GAPS = {
    "linalg.ldl_factor": {"device": _NO_LDL},
    "linalg.ldl_factor_ex": {"device": _NO_LDL},
    "linalg.ldl_solve": {"device": _NO_LDL},
}
