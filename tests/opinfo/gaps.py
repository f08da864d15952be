"""Every known gap: for an entry of the database, the tests that it fails and why. Each is a strict xfail."""

_NO_LDL = "XLA has no pivoted LDL factorisation"

#: The tests are the aspects of `test_database.py`, and "device", which fails on a CPU fallback.
GAPS = {
    "_upsample_bilinear2d_aa": {"dtypes": "in uint8 the CPU uses fixed point, so a pixel can differ by 1"},
    "chalf": dict.fromkeys(["static", "dynamic", "replayed", "dtypes"], "XLA has no complex32, so it is refused"),
    "grid_sampler_2d": {"dtypes": "in 16 bits the CPU rounds the coordinates, and is the further from float64"},
    "linalg.ldl_factor": {"device": _NO_LDL},
    "linalg.ldl_factor_ex": {"device": _NO_LDL},
    "linalg.ldl_solve": {"device": _NO_LDL},
    "nn.functional.batch_norm": {"replayed": "a selection with one dimension is refused, even if it turns out empty"},
}

#: The numbers that stay in a graph's key, as patterns for "operator.argument", and why. Each value is compiled anew.
IN_KEY = {
    r"conv\w*\.(stride|padding|dilation|groups)": "XLA builds a convolution around its window",
    r"\w*(avg|max)_pool\w*\.(kernel_size|stride|padding|dilation)": "a pooling window is unrolled",
    r"fft_\w+\.[ns]|stft\.n_fft": "padding would change every frequency",
    r"diff\.n|linalg_matrix_power\.n|combinations\.r|gradient\.edge_order": "it says how many operators there are",
    r"rot90\.k": "it picks one of four graphs",
    r"(as_strided\w*|view|unfold)\.(size|stride)": "it picks one of a few ways to read a view",
    r"(channel_shuffle|group_norm)\.\w*groups|im2col\.(kernel_size|dilation)": "only where it makes a size of 1",
}

#: The same as `GAPS`, for `test_modules.py`, `test_optimizers.py`, `test_deterministic.py` and `test_overlap.py`.
MODULE_GAPS = {}
OPTIMIZER_GAPS = {}
DETERMINISTIC_GAPS = {"chalf": {"deterministic": GAPS["chalf"]["static"]}}
OVERLAP_GAPS = {
    name: {"out": "the device gives the right result where a copy inside the CPU's kernel refuses"}
    for name in ("_chunk_cat", "histogram")
}
