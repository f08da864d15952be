"""Plain PyTorch programs that know nothing of the back end that runs them."""

from .base import Workload
from .geometry import DetectionLoss, GraphNetwork, PointCloud, RayMarch
from .images import StaticConvnet
from .language import Decoding, MaskedLM, StaticGPT, VarlenBert
from .selection import FilteredMLP, MixtureOfExperts, TripletMining

WORKLOADS: dict[str, type[Workload]] = {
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
