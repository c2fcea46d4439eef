import torch


def all_heads(network, hu, rois):
    """The screening map; then the nodule logit, the mask and the outputs for each RoI."""
    image, early, screening = network.look(hu, torch.zeros(len(hu), 2))
    grain = torch.zeros(len(rois), 2)
    return screening, network.roi_head(early, rois, grain), *network.outline(early, image, rois, grain)
