"""Named spans in `torch.profiler`."""

import torch

#: Costs next to nothing while no profiler is running, which `record_function` does not.
span = torch._C._profiler._RecordFunctionFast
