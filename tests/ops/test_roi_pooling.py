import pytest
import torch
import torchvision

from leafspot.ops.roi_pooling import roi_align, roi_max_pool

STRIDES = [4, 8]


def make_regions():
    feature_maps = [torch.randn(2, 5, 64 // s, 96 // s, requires_grad=True) for s in STRIDES]
    corner = torch.rand(60, 2) * 120 - 20  # some lie across or beyond the borders
    boxes = torch.cat([corner, corner + torch.rand(60, 2) * 50 + 0.5], 1)
    return feature_maps, boxes, torch.randint(2, (60,)), torch.randint(2, (60,))


def pool_by_loop(pool, feature_maps, boxes, image_indices, levels, **options):
    rows = [
        pool(feature_maps[n][p : p + 1], [box[None]], 3, 1 / STRIDES[n], **options)
        for box, p, n in zip(boxes, image_indices, levels, strict=True)
    ]
    return torch.cat(rows).permute(0, 2, 3, 1)


@pytest.mark.parametrize("sampling_ratio", [1, 2])
def test_align_matches_torchvision_forward_and_backward(sampling_ratio):
    feature_maps, *regions = make_regions()
    actual = roi_align(feature_maps, STRIDES, *regions, 3, sampling_ratio)
    expected = pool_by_loop(
        torchvision.ops.roi_align,
        feature_maps,
        *regions,
        sampling_ratio=sampling_ratio,
        aligned=True,
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    upstream = torch.randn_like(actual)
    gradients = [
        torch.autograd.grad(pooled, feature_maps, upstream) for pooled in (actual, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_max_pool_reads_each_region_from_its_image_and_level():
    feature_maps, *regions = make_regions()
    expected = pool_by_loop(torchvision.ops.roi_pool, feature_maps, *regions)
    torch.testing.assert_close(roi_max_pool(feature_maps, STRIDES, *regions, 3), expected)
