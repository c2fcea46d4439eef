import torch


def all_heads(network, hu, rois):
    """The screening map; then the nodule logit, the mask and the outputs for each RoI."""
    image, early, screening = network.feature_maps(hu, torch.zeros(len(hu), 2))
    resolution = torch.zeros(len(rois), 2)
    return screening, network.roi_head(early, rois, resolution), *network.outline(early, image, rois, resolution)
