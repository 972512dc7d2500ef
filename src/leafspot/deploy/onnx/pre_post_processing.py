"""The ONNX graphs that resize an image for a traced network, and filter the network's boxes.

The network maps `pixels`, uint8 (H, W, 3) at the model's scale, to its outputs. These edges keep
their names in the composed graph, so that `load_onnx` can extract the network again. The graphs
here have Constant nodes and no initializers, so that all passes can share the network's weights.
"""

import zlib

import onnx
from onnx.compose import add_prefix_graph, merge_graphs

from leafspot.ops.tiling import list_passes
from leafspot.structures import Framing

NETWORK_INPUT = "pixels"
DETECTOR_OUTPUTS = ["all_boxes", "all_scores", "all_labels"]
CLASSIFIER_OUTPUTS = ["probabilities", "embedding"]

_RESIZE_NODES = """
    float_image = Cast <to = 1> (image)
    planes = Transpose <perm = [2, 0, 1]> (float_image)
    resized = Resize <mode = "linear", antialias = 1, axes = [1, 2]> (planes, , , output_size)
    rounded = Round (resized)
    uint8_planes = Cast <to = 2> (rounded)
    pixels = Transpose <perm = [1, 2, 0]> (uint8_planes)
"""


def compose_classifier(network: onnx.GraphProto, image_size: int) -> onnx.GraphProto:
    """Return a graph that resizes an image to `image_size` squared, and runs `network`."""
    resize = onnx.parser.parse_graph(f"""
        resize (uint8[height, width, 3] image) => (uint8[{image_size}, {image_size}, 3] pixels) {{
            output_size = Constant <value_ints = [{image_size}, {image_size}]> ()
            {_RESIZE_NODES}
        }}""")
    return _connect_graphs(resize, _prefix_internal_names(network))


def compose_detector(
    network: onnx.GraphProto, framing: Framing, score_threshold: float, nms_iou: float
) -> onnx.GraphProto:
    """Return a graph that runs `network` on the whole image, once for each pass of `ops.tiling`."""
    network, graphs = _prefix_internal_names(network), []
    for long_side, *box_size_range in list_passes(*framing):
        min_size, max_size = (size * long_side / framing.image_size for size in box_size_range)
        graph = _connect_graphs(_make_resize_graph(long_side), network)
        graphs.append(
            _connect_graphs(graph, _make_filter_graph(score_threshold, min_size, max_size))
        )
    return _merge_passes(graphs, nms_iou) if len(graphs) > 1 else graphs[0]


def compute_checksums(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the CRC-32 of each weight by its name. The ONNX format has no checksum."""
    return {
        weight.name: zlib.crc32(weight.raw_data) for weight in graph.initializer if weight.raw_data
    }


def _prefix_internal_names(network: onnx.GraphProto) -> onnx.GraphProto:
    """Return a copy in which no name of the tracer's collides with one in this module."""
    return add_prefix_graph(network, "network/", rename_inputs=False, rename_outputs=False)


def _connect_graphs(first: onnx.GraphProto, second: onnx.GraphProto) -> onnx.GraphProto:
    """Feed each input of `second` from the output of `first` that has its name."""
    io_map = [(value.name, value.name) for value in second.input]
    return merge_graphs(first, second, io_map, name="leafspot", doc_string="")


def _make_resize_graph(long_side: int) -> onnx.GraphProto:
    """Resize to `long_side`. The output `box_scale` maps boxes back to the image's pixels."""
    return onnx.parser.parse_graph(f"""
        resize (uint8[height, width, 3] image) => (uint8[?, ?, 3] pixels, float[4] box_scale) {{
            long_side = Constant <value_float = {long_side:f}> ()
            min_side = Constant <value_float = 1.0> ()
            xyxy_axes = Constant <value_ints = [1, 0, 1, 0]> ()
            input_shape = Shape <end = 2> (image)
            input_size = Cast <to = 1> (input_shape)
            input_long_side = ReduceMax (input_size)
            scale = Div (long_side, input_long_side)
            scaled_size = Mul (input_size, scale)
            rounded_size = Round (scaled_size)
            clamped_size = Max (rounded_size, min_side)
            output_size = Cast <to = 7> (clamped_size)
            inverse_scale = Div (input_size, clamped_size)
            box_scale = Gather (inverse_scale, xyxy_axes)
            {_RESIZE_NODES}
        }}""")


def _make_filter_graph(score_threshold: float, min_size: float, max_size: float) -> onnx.GraphProto:
    """Keep the boxes whose score, and longer side in the network's pixels, are within bounds."""
    return onnx.parser.parse_graph(f"""
        filter (
            float[?, 4] all_boxes, float[?] all_scores, int64[?] all_labels, float[4] box_scale
        ) => (float[?, 4] boxes, float[?] scores, int64[?] labels) {{
            score_threshold = Constant <value_float = {score_threshold:.12f}> ()
            min_size = Constant <value_float = {min_size:f}> ()
            max_size = Constant <value_float = {min(max_size, 1e9):f}> ()
            last_axis = Constant <value_ints = [1]> ()
            top_left, bottom_right = Split <axis = 1, num_outputs = 2> (all_boxes)
            side_lengths = Sub (bottom_right, top_left)
            box_sizes = ReduceMax <keepdims = 0> (side_lengths, last_axis)
            clipped_sizes = Clip (box_sizes, min_size, max_size)
            is_in_range = Equal (box_sizes, clipped_sizes)
            is_confident = GreaterOrEqual (all_scores, score_threshold)
            is_selected = And (is_in_range, is_confident)
            rescaled_boxes = Mul (all_boxes, box_scale)
            boxes = Compress <axis = 0> (rescaled_boxes, is_selected)
            scores = Compress <axis = 0> (all_scores, is_selected)
            labels = Compress <axis = 0> (all_labels, is_selected)
        }}""")


def _merge_passes(graphs: list[onnx.GraphProto], nms_iou: float) -> onnx.GraphProto:
    """Return one graph that runs `graphs` on a shared input and weights, then class-wise NMS."""
    for index, graph in enumerate(graphs):
        add_prefix_graph(
            graph,
            f"pass_{index}/",
            rename_edges=index > 0,  # `load_onnx` extracts the network from the first pass
            rename_inputs=False,
            rename_initializers=False,
            rename_value_infos=False,
            inplace=True,
        )
    boxes, scores, labels = (
        ", ".join(f'"{graph.output[index].name}"' for graph in graphs) for index in range(3)
    )
    nms = onnx.parser.parse_graph(f"""
        nms () => (float[lesions, 4] boxes, float[lesions] scores, int64[lesions] labels) {{
            max_box_count = Constant <value_ints = [1000000]> ()
            nms_iou = Constant <value_floats = [{nms_iou:f}]> ()
            axis_0 = Constant <value_ints = [0]> ()
            axis_1 = Constant <value_ints = [1]> ()
            axes_0_1 = Constant <value_ints = [0, 1]> ()
            box_index_column = Constant <value_int = 2> ()
            merged_boxes = Concat <axis = 0> ({boxes})
            merged_scores = Concat <axis = 0> ({scores})
            merged_labels = Concat <axis = 0> ({labels})
            float_labels = Cast <to = 1> (merged_labels)
            label_column = Unsqueeze (float_labels, axis_1)
            class_offsets = Mul (label_column, input_long_side)
            offset_boxes = Add (merged_boxes, class_offsets)
            box_batch = Unsqueeze (offset_boxes, axis_0)
            score_batch = Unsqueeze (merged_scores, axes_0_1)
            selection = NonMaxSuppression (box_batch, score_batch, max_box_count, nms_iou)
            box_indices = Gather <axis = 1> (selection, box_index_column)
            boxes = Gather (merged_boxes, box_indices)
            scores = Gather (merged_scores, box_indices)
            labels = Gather (merged_labels, box_indices)
        }}""")
    nodes, first = [node for graph in (*graphs, nms) for node in graph.node], graphs[0]
    return onnx.helper.make_graph(
        nodes, first.name, first.input, nms.output, first.initializer, value_info=first.value_info
    )
