"""The evaluator of each task, on each kind of ground truth."""

from leafspot.data.modules.base import PhotoDataModule
from leafspot.data.modules.classification import ClassificationDataModule
from leafspot.data.modules.detection import DetectionDataModule
from leafspot.data.modules.masks import MaskDataModule
from leafspot.evaluation.evaluators.base import Evaluator
from leafspot.evaluation.evaluators.classification import ClassificationEvaluator
from leafspot.evaluation.evaluators.detection import DetectionEvaluator
from leafspot.evaluation.evaluators.segmentation import SegmentationEvaluator, SeverityEvaluator
from leafspot.structures import Task

EVALUATORS: dict[tuple[Task, type[PhotoDataModule]], type[Evaluator]] = {
    (Task.LESION_DETECTION, DetectionDataModule): DetectionEvaluator,
    (Task.LEAF_DETECTION, DetectionDataModule): DetectionEvaluator,
    (Task.LEAF_DETECTION, MaskDataModule): SegmentationEvaluator,
    (Task.CLASSIFICATION, ClassificationDataModule): ClassificationEvaluator,
    (Task.LEAF_SEGMENTATION, MaskDataModule): SegmentationEvaluator,
    (Task.FIELD_DIAGNOSIS, ClassificationDataModule): ClassificationEvaluator,
    (Task.FIELD_DIAGNOSIS, MaskDataModule): SegmentationEvaluator,
    (Task.SEVERITY, MaskDataModule): SeverityEvaluator,
}


def get_evaluator_class(task: Task, data: PhotoDataModule) -> type[Evaluator]:
    for data_class in type(data).__mro__:
        if (task, data_class) in EVALUATORS:
            return EVALUATORS[task, data_class]
    raise TypeError(
        f"A model with task={task} cannot be evaluated on data={type(data).__name__}. A detector "
        "needs boxes; a classifier takes class directories, data.crops() or data.photo_labels(); a "
        "segmenter and severity take a MaskDataModule."
    )
