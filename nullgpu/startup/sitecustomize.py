"""Python runs this as it starts, in every process on the null GPU, Piper's workers among them."""

import torch

from nullgpu.operators import Watcher

# cuDNN's planner asks more of a GPU than the null one can answer.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
Watcher().__enter__()  # type: ignore[no-untyped-call]
