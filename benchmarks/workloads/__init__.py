"""Plain PyTorch programs that know nothing of the back end that runs them."""

from .base import Workload
from .geometry import DetectionLoss, GraphNetwork, PointCloud, RayMarch
from .images import StaticConvnet
from .irregular import Augmentation, ParseTrees, PowerIteration, StochasticDepth, TeacherForcing
from .language import Decoding, MaskedLM, StaticGPT, VarlenBert
from .large import LlamaDecoding, LlamaTraining, MixtralTraining
from .narrow import DeepBert, DeepConvnet, DeepDecoding
from .pretrained import Embedding, FineTuning, Generation, GenerationInBfloat16, Speech, Vision
from .selection import FilteredMLP, MixtureOfExperts, TripletMining
from .sparse import ClickModel, JaggedEncoder, SparseAttention
from .zoo import LIBRARIES

_REGULAR: dict[str, type[Workload]] = {
    "filtered_mlp": FilteredMLP,
    "masked_lm": MaskedLM,
    "moe": MixtureOfExperts,
    "detection_loss": DetectionLoss,
    "ray_march": RayMarch,
    "varlen_bert": VarlenBert,
    "static_convnet": StaticConvnet,
    "static_gpt": StaticGPT,
    "graph_network": GraphNetwork,
    "point_cloud": PointCloud,
    "triplet_mining": TripletMining,
    "decoding": Decoding,
}
_IRREGULAR: dict[str, type[Workload]] = {
    "stochastic_depth": StochasticDepth,
    "teacher_forcing": TeacherForcing,
    "parse_trees": ParseTrees,
    "augmentation": Augmentation,
    "power_iteration": PowerIteration,
}
_NARROW: dict[str, type[Workload]] = {"deep_bert": DeepBert, "deep_decoding": DeepDecoding, "deep_convnet": DeepConvnet}
_SPARSE: dict[str, type[Workload]] = {
    "jagged_encoder": JaggedEncoder,
    "click_model": ClickModel,
    "sparse_attention": SparseAttention,
}
_LARGE: dict[str, type[Workload]] = {
    "llama_training": LlamaTraining,
    "llama_decoding": LlamaDecoding,
    "mixtral_training": MixtralTraining,
}
_PRETRAINED: dict[str, type[Workload]] = {
    "generation": Generation,
    "generation_bf16": GenerationInBfloat16,
    "embedding": Embedding,
    "speech": Speech,
    "vision": Vision,
    "fine_tuning": FineTuning,
}
_ZOO = {name: workload for workloads in LIBRARIES.values() for name, workload in workloads.items()}

#: Each stresses another part of a back end, and so has a mean of its own.
FAMILIES = {
    "regular": _REGULAR,
    "irregular": _IRREGULAR,
    "narrow": _NARROW,
    "sparse": _SPARSE,
    "pretrained": _PRETRAINED,
    "large": _LARGE,
    "zoo": _ZOO,
}
#: Those that need no download, no environment of their own and no accelerator.
OWN = _REGULAR | _IRREGULAR | _NARROW | _SPARSE
WORKLOADS = OWN | _PRETRAINED | _LARGE | _ZOO
