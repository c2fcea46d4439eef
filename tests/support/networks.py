import torch


def all_heads(network, hu, rois):
    """The proposal map; then the nodule logit, the mask and the outputs for each RoI."""
    image, early, proposals = network.feature_maps(hu, torch.zeros(len(hu), 2))
    resolution = torch.zeros(len(rois), 2)
    return proposals, network.roi_head(early, rois, resolution), *network.outline(early, image, rois, resolution)
