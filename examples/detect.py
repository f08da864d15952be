"""Fine-tunes torchvision's Faster R-CNN to find discs and squares, and runs it on pictures that it has not seen.

Each picture has its own size and number of shapes, and the numbers of proposals, samples and detections depend on the
data. The code is what you would write for any other device. It needs torchvision, huggingface_hub and safetensors.
"""

import argparse
import random

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision import models, ops
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import torch_limber

DISC, SQUARE = 1, 2
Target = dict[str, torch.Tensor]


def picture(rng: random.Random, device: str) -> tuple[torch.Tensor, Target]:
    """Two to four bright shapes on a noisy ground, each in a quarter of its own."""
    height, width = rng.randint(80, 96), rng.randint(96, 128)
    image, boxes, labels = torch.rand(3, height, width) * 0.4, [], []
    for row, column in rng.sample([(0, 0), (0, 1), (1, 0), (1, 1)], rng.randint(2, 4)):
        side, label = rng.randint(20, 36), rng.choice([DISC, SQUARE])
        top = row * (height // 2) + rng.randint(0, height // 2 - side)
        left = column * (width // 2) + rng.randint(0, width // 2 - side)
        line = torch.linspace(-1, 1, side)
        is_inside = (line[:, None].hypot(line) <= 1) | (label == SQUARE)
        image[:, top : top + side, left : left + side][:, is_inside] = 0.5 + torch.rand(3, 1) / 2
        boxes.append([left, top, left + side, top + side])
        labels.append(label)
    target = {"boxes": torch.tensor(boxes, dtype=torch.float32), "labels": torch.tensor(labels)}
    return image.to(device), {name: tensor.to(device) for name, tensor in target.items()}


def detector(repository: str) -> FasterRCNN:
    """New heads on the first two stages of a pretrained ResNet-18, of which the second is trained."""
    resnet = models.resnet18(norm_layer=ops.FrozenBatchNorm2d)
    resnet.load_state_dict(load_file(hf_hub_download(repository, "model.safetensors")))
    backbone = torch.nn.Sequential(*list(resnet.children())[:6])
    backbone[:5].requires_grad_(False)
    backbone.out_channels = 128
    return FasterRCNN(
        backbone,
        min_size=96,
        max_size=128,
        rpn_anchor_generator=AnchorGenerator(sizes=((24, 32, 40),), aspect_ratios=((1.0,),)),
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=32,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], output_size=4, sampling_ratio=2),
        box_head=TwoMLPHead(128 * 4 * 4, 64),
        box_predictor=FastRCNNPredictor(64, num_classes=3),
        box_batch_size_per_image=32,
        box_score_thresh=0.5,
        box_nms_thresh=0.3,
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k", help="a ResNet-18 on the Hugging Face hub")
    parser.add_argument("--steps", type=int, default=120, help="each takes two pictures")
    parser.add_argument("--tests", type=int, default=20, help="how many new pictures it is then shown")
    parser.add_argument("--device", default="limber")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    rng, model = random.Random(0), detector(options.backbone).to(options.device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    for step in range(1, options.steps + 1):
        images, targets = zip(*(picture(rng, options.device) for _ in range(2)))
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0 or step == options.steps:
            print(f"step {step}: loss {loss.item():.3f}")

    found = shapes = detections = 0
    model.eval()
    with torch.no_grad():
        for _ in range(options.tests):
            image, target = picture(rng, options.device)
            [result] = model([image])
            is_close = ops.box_iou(target["boxes"], result["boxes"]) > 0.5
            found += (is_close & (target["labels"][:, None] == result["labels"])).any(1).sum().item()
            shapes, detections = shapes + len(target["labels"]), detections + len(result["labels"])
    print(f"found {found} of {shapes} shapes, with {detections} detections")
    counts = torch_limber.metrics()
    print(f"that took {counts.compiles} compiles and {counts.size_reads} size reads")


if __name__ == "__main__":
    main()
